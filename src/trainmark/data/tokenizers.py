"""A model's tokenizer and chat template, and the tokens of a sample that carry a loss."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from trainmark.data.chats import Messages, Sample, plain_text
from trainmark.data.documents import IGNORED
from trainmark.spec.errors import UserError, cannot_fetch
from trainmark.spec.run import Tokens

_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


@dataclass(frozen=True)
class Tokenizer:
    tokens: Tokens
    made: Any = None  # by transformers; None takes each byte as a token

    @property
    def has_template(self) -> bool:
        return self.made is not None and bool(self.made.chat_template)

    def encode(self, text: str, with_marks: bool = False) -> list[int]:
        if self.made is None:
            return list(text.encode())
        return list(self.made(text, add_special_tokens=with_marks, verbose=False)["input_ids"])

    def marked(self, text: str, length: int, is_target: bool = False) -> tuple[list[int], bool]:
        """With the model's own marks, which it keeps if it is cut, and whether it was."""
        if self.made is None:
            return (ids := self.encode(text))[:length], len(ids) > length
        given = {"text_target" if is_target else "text": text, "verbose": False}
        if len(ids := self.made(**given)["input_ids"]) <= length:
            return ids, False
        return self.made(**given, max_length=length, truncation=True)["input_ids"], True

    def written(self, messages: Messages) -> list[int]:
        """A template writes the model's own marks, so they are not added again."""
        return self.encode(self._rendered(messages))

    def with_answers(self, sample: Sample) -> tuple[list[int], list[int]]:
        """Its tokens, and its labels, which leave out all but the answers."""
        content = sample.content
        if isinstance(content, str):
            ids = self._ended(content)
            asked = self.encode(content[: sample.prompt], with_marks=True)
            return ids, _labels(ids, [(_shared(asked, ids), len(ids))])
        answers = sample.answers
        if not self.has_template:
            ids, spans = self._ended(plain_text(content)), []
            for turns in answers:
                asked = self.encode(plain_text(content[: turns.start]) + "\n", with_marks=True)
                said = self.encode(plain_text(content[: turns.stop]), with_marks=True)
                end = len(ids) if turns.stop == len(content) else _shared(said, ids)
                spans.append((_shared(asked, ids), end))
            return ids, _labels(ids, spans)
        if sample.prompt is None and _MARKS_ANSWERS.search(self.made.get_chat_template()):
            found = self._applied(content, return_dict=True, return_assistant_tokens_mask=True)
            pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
            return found["input_ids"], [token if is_said else IGNORED for token, is_said in pairs]
        ids = self.encode(text := self._rendered(content))
        if sample.prompt is not None:
            asked = self.encode(self._rendered(content[: sample.prompt], asks=True))
            return ids, _labels(ids, [(_shared(asked, ids), len(ids))])
        places = (self._place_of_answer(content[: turns.stop], text) for turns in answers)
        spans = [
            (self._upto(start, text, ids), self._upto(end, text, ids)) for start, end in places
        ]
        return ids, _labels(ids, spans)

    def _ended(self, text: str) -> list[int]:
        """The model must also learn where an answer stops."""
        ids, end = self.encode(text, with_marks=True), getattr(self.made, "eos_token_id", None)
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _upto(self, place: int, text: str, ids: list[int]) -> int:
        return len(ids) if place == len(text) else _shared(self.encode(text[:place]), ids)

    def _place_of_answer(self, messages: Messages, whole: str) -> tuple[int, int]:
        """Of the last message, from the end of its role's header to the end of its turn."""
        if len(messages) == 1:
            raise UserError("begins with an answer. Put a question first, or set `loss_on: all`.")
        asked, said = self._rendered(messages[:-1], asks=True), self._rendered(messages)
        start, answer = _shared(asked, whole), messages[-1]["content"].strip()
        if whole.startswith(said) and start >= min(len(asked), len(self._rendered(messages[:-1]))):
            return start, len(said)
        # Some write the last answer otherwise than the earlier ones, such as with its reasoning.
        found = whole.find(answer, start) if answer and answer in said else -1
        if found < 0 or not whole.startswith(self._rendered(messages[:-1])):
            raise UserError(
                "has an answer that cannot be found in what the chat template writes. Save it as "
                "a `prompt` and a `completion`, or set `loss_on: all`."
            )
        end = found + len(answer)
        return start, end + _shared(said.rpartition(answer)[2], whole[end:])

    def _rendered(self, messages: Messages, asks: bool = False) -> str:
        return str(self._applied(messages, tokenize=False, add_generation_prompt=asks))

    def _applied(self, messages: Messages, **settings: bool) -> Any:
        try:
            return self.made.apply_chat_template(messages, **settings)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"does not fit the tokenizer's chat template ({error}).") from error


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start. A token may reach across the end of a prompt."""
    if one == other[: len(one)]:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), len(other))


def _labels(ids: list[int], answers: list[tuple[int, int]]) -> list[int]:
    labels = [IGNORED] * len(ids)
    for start, end in answers:
        labels[start:end] = ids[start:end]
    return labels


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Tokenizer(Tokens(258, mask=257, pad=256))
    from transformers import AutoTokenizer

    try:
        place = Path(name).expanduser() if name[0] == "~" else name
        made = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"tokenizer: {cannot_fetch(name, error)}") from error
    if len(made) <= len(made.all_special_ids):  # as transformers makes from a config alone
        raise UserError(f"tokenizer: '{name}' holds no vocabulary. Name one that does, or `bytes`.")
    made.truncation_side = "right"
    pad = next(each for each in (made.pad_token_id, made.eos_token_id, 0) if each is not None)
    special = tuple(sorted(made.all_special_ids))
    return Tokenizer(Tokens(len(made), made.mask_token_id, special, pad), made)
