"""The real worker as a contender: JOB.json.

A turn is clocked from outside the loop, so it includes the sensors and all else between windows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from baselines.turn import Turn

from trainmark.worker import main, process


def start_in_turns(start: Callable[..., None], *settings: Any) -> None:
    start(*settings)
    from trainmark.worker.training import Training

    after_steps, turn = Training._after_steps, Turn()

    def after_steps_in_turns(training: Training, scores: Any, seconds: float) -> bool:
        go_on = after_steps(training, scores, seconds)
        turn.took(len(scores))
        return go_on

    Training._after_steps = after_steps_in_turns


process.start_framework = partial(start_in_turns, process.start_framework)
process.start_pytorch = partial(start_in_turns, process.start_pytorch)
main.main()
