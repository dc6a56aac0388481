"""What a row of text or chat data says, and which part of it is the answer."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trainmark.data.tables import TEXT_COLUMNS, Frame, unused_columns
from trainmark.parsing.table import place_of, places_of, plain
from trainmark.spec.errors import UserError

Messages = list[dict[str, Any]]
ASSISTANT = "assistant"


@dataclass(frozen=True)
class Sample:
    content: str | Messages
    prompt: int | None = None  # its first so many characters or messages, if it has a completion

    @property
    def is_plain_text(self) -> bool:
        return isinstance(self.content, str) and self.prompt is None

    @property
    def text(self) -> str:
        return self.content.strip() if isinstance(self.content, str) else plain_text(self.content)

    @property
    def answers(self) -> list[range]:
        """Of a conversation: the messages of each."""
        if self.prompt is not None:
            return [range(self.prompt, len(self.content))]
        messages: Any = self.content
        turns = [range(n, n + 1) for n, each in enumerate(messages) if each["role"] == ASSISTANT]
        if not turns:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise UserError(
                f"has no answer to learn, as its roles are {roles}. Call the answering one "
                f"`{ASSISTANT}`, or set `loss_on: all`."
            )
        return turns

    def as_a_pair(self) -> tuple[str, str]:
        """What an encoder reads, and what a decoder writes: the last answer."""
        if self.is_plain_text:
            raise UserError("has only a text, and seq2seq needs a prompt and a completion.")
        if isinstance(self.content, str):
            return self.content[: self.prompt], self.content[self.prompt :]
        last = self.answers[-1]
        question, answer = self.content[: last.start], self.content[last.start : last.stop]
        return plain_text(question), plain_text(answer)


def samples_in(frame: Frame, left_out: list[str]) -> list[Sample]:
    entry, headers = frame.entry, frame.headers
    if entry.text:
        places = {"text": place_of(entry.text, headers)}
    else:
        names = (name for name in TEXT_COLUMNS if places_of(name, headers))
        places = {name: place_of(name, headers) for name in names}
        if not places.keys() & {"messages", "completion", "text"}:
            raise UserError(
                f"{frame.place(0) if len(frame.cells) else 'it'} has no `messages`, no "
                " `prompt` and `completion`, and no `text`. Rename its "
                f"columns, or set `text` to the column that holds it: {', '.join(headers)}."
            )
    samples, used = [], set[str]()
    for row, values in enumerate(frame.cells.iloc[:, [*places.values()]].itertuples(index=False)):
        given = {name: v for name, v in zip(places, values, strict=True) if not _is_empty(v)}
        try:
            parts = _parts(given, [headers[place] for place in places.values()])
            samples.append(_sample(parts))
        except UserError as error:
            raise UserError(f"{frame.place(row)} {error}") from error
        used |= parts.keys()
    target = [place_of(entry.target, headers)] if entry.target else []
    left_out += unused_columns(frame, {*target, *(places[name] for name in used)})
    return samples


def _is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return not len(value)
    return bool(pd.isna(value)) or not str(value).strip()


def _parts(given: dict[str, Any], headers: list[str]) -> dict[str, Any]:
    for names in (["messages"], ["prompt", "completion"], ["text"]):
        if given.keys() >= set(names):
            return {name: given[name] for name in names}
    if given:
        raise UserError(f"has only a {next(iter(given))}. It needs a prompt and a completion.")
    raise UserError(f"has nothing under {' or '.join(map(repr, headers))}. Fill it or remove it.")


def _sample(parts: dict[str, Any]) -> Sample:
    values = {name: _unpacked(name, value) for name, value in parts.items()}
    content: str | Messages
    if "messages" not in values and not any(isinstance(v, list | dict) for v in values.values()):
        values = {name: str(value) for name, value in values.items()}
        content = _checked("".join(values.values()))
    elif all(isinstance(value, list) and value for value in values.values()):
        content = [_message(message) for value in values.values() for message in value]
    else:
        raise UserError(f"has no list of messages under {' and '.join(values)}.")
    return Sample(content, len(values["prompt"]) if "prompt" in values else None)


def _unpacked(name: str, value: Any) -> Any:
    """CSV holds a list as its JSON."""
    if isinstance(value, str) and (name == "messages" or value.startswith('[{"role"')):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UserError("has messages that are not JSON. Save them as JSON Lines.") from error
    return value


def _message(message: Any) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    found = {
        plain(key) if plain(key) in ("role", "content") else key: value
        for key, value in pairs
        if value is not None
    }
    content = found.get("content", "" if "tool_calls" in found else None)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UserError("has a message with a part that is not text, such as an image.")
        content = "".join(map(str, texts))
    if not isinstance(found.get("role"), str) or not isinstance(content, str):
        raise UserError("has a message that lacks a `role` or a `content`. Both must be text.")
    return found | {"role": found["role"].strip().lower(), "content": _checked(content)}


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"has half of a character, {text[error.start]!a}. Remove it.") from error
    return text


def plain_text(messages: Messages) -> str:
    """For a tokenizer that has no chat template."""
    return "\n".join(filter(None, (message["content"].strip() for message in messages)))
