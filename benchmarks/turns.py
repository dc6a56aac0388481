"""Processes that stay alive side by side and run one at a time, for a fraction of a second each.

A shared machine's speed moves by tens of percent within a minute. Neighbouring turns see the same
speed, so their ratio can settle a target of a few percent, which whole runs in sequence cannot.
"""

import os
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median

import psutil

from trainmark.stats.intervals import Estimate, geometric_mean

# The first holds the compilation, and the second is still warming up.
_UNCOUNTED_TURNS = 2
# Milliseconds a step, in each turn of each contender.
Round = dict[str, list[float]]


@dataclass(frozen=True)
class Contender:
    arguments: Sequence[object]  # of Python, for a script that uses baselines/turn.py
    environment: Mapping[str, str] = field(default_factory=dict)


def take_turns(contenders: Mapping[str, Contender], turns: int, seed: int) -> Round:
    order = random.Random(seed)
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(_warmed_up(contenders[name]))
            for name in order.sample(list(contenders), len(contenders))
        }
        step_ms: Round = {name: [] for name in contenders}
        for _ in range(turns):
            for name in order.sample(list(running), len(running)):
                step_ms[name].append(_turn(running[name]))
        return step_ms


def turn_ratio(rounds: Sequence[Round], top: str, bottom: str) -> Estimate:
    """The process stays the unit of replication: a round gives one value, its median ratio."""
    return geometric_mean(
        [median(a / b for a, b in zip(each[top], each[bottom], strict=True)) for each in rounds]
    )


@contextmanager
def _warmed_up(contender: Contender) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, *map(str, contender.arguments)],
        env=os.environ | dict(contender.environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            _answer(process)
            for _ in range(_UNCOUNTED_TURNS - 1):
                _turn(process)
            yield process
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()


def _turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return _answer(process)


def _answer(process: subprocess.Popen[str]) -> float:
    output = ""
    for line in process.stdout or ():
        if line.startswith("step_ms "):
            return float(line.split()[1])
        output += line
    raise RuntimeError(f"{process.args} ended before its turns did:\n{output[-3000:]}")
