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
    from trainmark.worker.loop import TrainingLoop

    after_window, turn = TrainingLoop._after_window, Turn()

    def after_window_in_turns(loop: TrainingLoop, scores: Any, seconds: float) -> bool:
        go_on = after_window(loop, scores, seconds)
        turn.took(len(scores))
        return go_on

    TrainingLoop._after_window = after_window_in_turns


process.start_framework = partial(start_in_turns, process.start_framework)
process.start_pytorch = partial(start_in_turns, process.start_pytorch)
main.main()
