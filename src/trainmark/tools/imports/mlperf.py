"""MLPerf Training logs: the `:::MLLOG` lines among a run's other output."""

import io
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

import msgspec
import pandas as pd

from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import quantity_of
from trainmark.tools.imports.settings import Columns
from trainmark.tools.imports.values import SPREAD, Span, spread

START = r"(?s).*?:::MLLOG \{"
# Every benchmark logs its quality as `eval_accuracy`, whatever it measures.
_LOSSES = ("llama", "gpt", "deepseek", "flux")
_OTHER_SCORES = ("rnnt", "gnmt", "transformer", "stable_diffusion")
_READ = {f"{part}_{end}" for part in ("run", "epoch", "block", "eval") for end in ("start", "stop")}
_READ |= {"global_batch_size", "submission_benchmark"}
Rows = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class _Counts:
    epoch_num: float | None = None
    first_epoch_num: float | None = None
    epoch_count: float | None = None
    samples_count: float | None = None
    status: Any = None


@dataclass(frozen=True)
class _Event:
    line: int
    key: str
    time_ms: float
    value: Any = None
    metadata: _Counts | None = None

    @property
    def at(self) -> _Counts:
        return self.metadata or _Counts()


def read_mlperf(text: str, chosen: Columns) -> pd.DataFrame:
    events = _events(text)
    facts = {event.key: event.value for event in events}
    batch, samples = (_count(facts.get(key)) for key in ("global_batch_size", "train_samples"))
    benchmark = str(facts.get("submission_benchmark"))
    scores = _scores(events, benchmark, chosen)
    attrs: dict[str, Any] = {"layout": "mlperf", "warnings": [], "stated": {"times": "each"}}
    attrs["assumed"] = {"steps_per_epoch": math.ceil(samples / batch)} if batch and samples else {}
    counts = [event.at for event in events if event.key in ("eval_accuracy", "block_stop")]
    by_samples = counts and all(
        at.samples_count is not None and at.epoch_num is at.first_epoch_num is None for at in counts
    )
    # BERT's `epoch_num` counts samples.
    if by_samples or (benchmark == "bert" and any((at.epoch_num or 0) > 1000 for at in counts)):
        counter, rows = "step", _by_samples(events, scores, batch, attrs)
    else:
        counter, rows = chosen.epoch or "epoch", _by_epochs(events, scores, attrs)
    attrs["stated"] |= {"batch": batch} if batch else {}
    used = _READ | {event.key for event in events if event.line in scores}
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    known = [name for name in names if quantity_of(name, chosen)]
    attrs["notes"] = [key for key in facts if key not in used]
    attrs["notes"] += [name for name in names if not quantity_of(name, chosen)]
    status = next((event.at.status for event in events if event.key == "run_stop"), None)
    if status != "success":
        ended = f"ended as '{status}'" if status else "has no run_stop with a status"
        attrs["warnings"].append(f"Its log {ended}, so the run may not have reached its target.")
    cells = [[n, *map(rows[n].get, known)] for n in sorted(rows)]
    table = pd.DataFrame(cells, [f"{counter} {n}" for n in sorted(rows)], [counter, *known], object)
    table.attrs.update(attrs.items())
    return table


def _count(value: Any) -> int | None:
    whole = isinstance(value, int | float) and 0 < value < 2**53 and value % 1 == 0
    return int(value) if whole else None


def _events(text: str) -> list[_Event]:
    events, decoder, trained = [], json.JSONDecoder(), False
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        # A launcher puts the rank before a line, and other output may follow it.
        if not (rest := line.partition(":::MLLOG ")[2].strip()):
            continue
        try:
            event = msgspec.convert(decoder.raw_decode(rest)[0] | {"line": number}, _Event)
        except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise UserError(
                f"line {number} is not a whole MLPerf event. Complete it or remove it."
            ) from error
        counts = (count for count in vars(event.at).values() if isinstance(count, float))
        if not all(0 <= count < 2**53 for count in counts):
            raise UserError(f"line {number} has an impossible count. Correct it.")
        if event.key == "run_start" and trained:
            raise UserError(f"line {number} starts another run. Put each run in a file of its own.")
        trained |= event.key in ("epoch_stop", "block_stop", "eval_accuracy")
        events.append(event)
    return events


def _scores(events: list[_Event], benchmark: str, chosen: Columns) -> dict[int, dict[str, Any]]:
    """The measured values of each line, under names that say what they are."""
    name = "eval_accuracy"
    if name not in vars(chosen).values():
        values = [e.value for e in events if e.key == name and isinstance(e.value, int | float)]
        if benchmark.startswith(_LOSSES):
            name = "eval_loss"
        elif benchmark.startswith(_OTHER_SCORES):
            name = f"eval_accuracy (no accuracy in {benchmark})"
        elif values and values[0] > max(values[-1], 1):
            raise UserError(
                "its eval_accuracy falls, so it may be a loss. Add "
                "--set column.val_loss=eval_accuracy or --set column.val_accuracy=eval_accuracy."
            )
    scores = {}
    for event in events:
        placed = event.at.epoch_num is not None or event.at.samples_count is not None
        key = name if event.key == "eval_accuracy" else event.key
        if event.key == "eval_accuracy" or (placed and event.key not in _READ):
            parts = event.value if isinstance(event.value, dict) else None
            named = {f"{key}.{part}": value for part, value in (parts or {}).items()}
            scores[event.line] = named or {key: event.value}
    return scores


def _by_epochs(events: list[_Event], scores: Rows, attrs: dict[str, Any]) -> Rows:
    part = "epoch" if any(event.key == "epoch_stop" for event in events) else "block"
    rows: Rows = {}
    starts: dict[int, _Event] = {}
    stops: dict[int, float] = {}
    first = reached = 0
    running = evaluated = False
    for event in events:
        at = event.at
        number = at.first_epoch_num if at.epoch_num is None else at.epoch_num
        if event.key == f"{part}_start":
            first = reached + 1 if number is None else int(number)
            starts.setdefault(first, event)  # every rank may log it
            reached, running = first + int(at.epoch_count or 1) - 1, True
        elif event.key == f"{part}_stop" and starts:
            stops[first], running = event.time_ms, False
        elif event.line in scores:
            # Some count evaluations from 1 and epochs from 0.
            exact = starts and (part == "epoch" or starts[first].at.epoch_count)
            epoch = reached if number is None else math.ceil(number)
            rows.setdefault(min(epoch, reached) if exact else epoch, {}).update(scores[event.line])
        evaluated |= running and event.key == "eval_start"
    spans: list[Span] = []
    following = dict(itertools.pairwise(sorted(starts)))
    for begin, stop in stops.items():
        count = 1 if part == "epoch" else starts[begin].at.epoch_count
        end = min(begin + (count or math.inf), following.get(begin, math.inf))
        if end == math.inf:  # the last block, which does not say how long it is
            end = max([begin, *rows]) + 1
        spans.append((begin - 1, end - 1, (stop - starts[begin].time_ms) / 1000))
    for epoch, seconds in spread(spans).items():
        rows.setdefault(epoch, {})["epoch_s"] = seconds
    attrs["warnings"] += [SPREAD] * any(end - begin > 1 for begin, end, _ in spans)
    attrs["assumed"]["includes_evaluation"] = evaluated
    attrs["counts_from"] = 1
    return rows


def _by_samples(
    events: list[_Event], scores: Rows, batch: int | None, attrs: dict[str, Any]
) -> Rows:
    """By step. Each row's time is that since the row before."""
    if batch is None:
        raise UserError("it counts samples, and has no global_batch_size. Import the whole log.")
    blocks = any(e.key == "block_stop" and e.at.samples_count is not None for e in events)
    opens, closes = ("block_start", "block_stop") if blocks else ("run_start", "eval_accuracy")
    rows: Rows = {}
    since = None
    for event in events:
        samples = event.at.samples_count or event.at.epoch_num
        if event.key == opens and since is None:
            since = event.time_ms
        elif samples and (event.line in scores or event.key == closes):
            row = rows.setdefault(math.ceil(samples / batch), {})
            row.update(scores.get(event.line, {}))
            if event.key == closes and since is not None:
                row["epoch_s"] = row.get("epoch_s", 0) + (event.time_ms - since) / 1000
                since = None if blocks else event.time_ms
    attrs["assumed"]["includes_evaluation"] = not blocks
    attrs["in_steps"] = True
    return rows
