"""The real worker as a contender: JOB.json.

A turn is clocked from outside the loop, so it includes the sensors and all else between windows.
"""

from typing import Any

from baselines.turn import Turn

from trainmark.worker import main, process

start_framework = process.start_framework


def start_in_turns(*settings: Any) -> None:
    start_framework(*settings)
    from trainmark.worker.loop import TrainingLoop

    after_window, turn = TrainingLoop._after_window, Turn()

    def after_window_in_turns(loop: TrainingLoop, scores: Any, seconds: float) -> bool:
        go_on = after_window(loop, scores, seconds)
        turn.took(len(scores))
        return go_on

    TrainingLoop._after_window = after_window_in_turns


process.start_framework = start_in_turns
main.main()
