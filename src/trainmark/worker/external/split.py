"""Asking a script's ranks where the time of their steps goes."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainmark.records.split import Line, RankSplit, Split, Timeline
from trainmark.traces.timeline import read_timeline
from trainmark.watcher.setup import Place, Setup
from trainmark.watcher.split import ANSWER, ASKED

# Enough for something that is done every tenth step to be seen three times, if there is time.
_STEPS, _FEWEST_STEPS, _MOST_STEPS = 30, 4, 2000
_LEAST_S, _MOST_S = 3.0, 30.0


def steps_for(step_s: float) -> int:
    wanted = max(_STEPS, min(_LEAST_S / step_s, _MOST_STEPS))
    return round(max(_FEWEST_STEPS, min(wanted, _MOST_S / step_s)))


def answers_of(folder: Path, take_steps: Callable[[], object], traced: int) -> list[dict[str, Any]]:
    """Of this node's ranks. On a GPU each also gets what its `traced` steps showed."""
    (folder / ASKED).touch()
    try:
        take_steps()
    finally:
        (folder / ASKED).unlink(missing_ok=True)
    answers = [json.loads(path.read_text()) for path in folder.glob(f"{ANSWER}*")]
    if any(answer["setup"]["device"] == "cuda" for answer in answers):
        timelines = map(read_timeline, sorted(folder.glob("trace-*")))
        of_rank = {
            each.rank or 0: asdict(each) | {"steps": traced} for each in timelines if each.device
        }
        answers = [answer | {"timeline": of_rank.get(answer["rank"])} for answer in answers]
    return answers


def split_of(answers: list[dict[str, Any]], ranks: int) -> Split | None:
    answers = sorted(answers, key=lambda answer: answer["rank"])
    if len(answers) < ranks or not all(answer["seconds"]["other"] for answer in answers):
        return None
    setup = answers[0]["setup"]
    places = {
        "sites": {name: Place(**place) for name, place in setup["sites"].items()},
        "graph_breaks": [Place(**place) for place in setup["graph_breaks"]],
    }
    return Split(list(map(_of_a_rank, answers)), Setup(**setup | places))


def _of_a_rank(answer: dict[str, Any]) -> RankSplit:
    lines = [Line(**line | {"place": Place(**line["place"])}) for line in answer["lines"]]
    timeline = Timeline(**answer["timeline"]) if answer.get("timeline") else None
    return RankSplit(answer["rank"], answer["seconds"], lines, timeline)
