"""A clock that gives each moment of a step to one phase."""

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any

PHASES = ("input", "forward", "backward", "optimizer", "communication", "other")


class Phases:
    """On a GPU the marks are events in its stream.

    So nothing waits for the device, and what the host does while the device is busy costs nothing.
    """

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._open = ["other"]
        self._steps: list[list[tuple[str, Any]]] = []
        self._last_gradient: Any = None
        self._hooks: list[Any] = []
        self._marks = [("other", self._now())]

    @property
    def current(self) -> str:
        return self._open[-1]

    def enter(self, phase: str) -> None:
        self._open.append(phase)
        self._marks.append((phase, self._now()))

    def leave(self) -> None:
        if self.current == "backward" and self._last_gradient is not None:
            self._marks.append(("communication", self._last_gradient))
            self._last_gradient = None
        self._open = self._open[:-1] or ["other"]
        self._marks.append((self.current, self._now()))

    def during(self, phase: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.enter(phase)
        try:
            return call(*args, **kwargs)
        finally:
            self.leave()

    def follow_gradients(self, parameters: Any) -> None:
        """DDP waits for the all-reduce inside `backward`, after the last gradient is ready."""

        def ready(_: object) -> None:
            self._last_gradient = self._now()

        trained = (each for each in parameters if each.requires_grad)
        self._hooks += [each.register_post_accumulate_grad_hook(ready) for each in trained]

    def end_step(self, is_kept: bool = True) -> None:
        now = self._now()
        if is_kept:
            self._steps.append([*self._marks, ("", now)])
        self._marks = [(self.current, now)]

    def finish(self) -> list[dict[str, float]]:
        """The seconds of each phase, in each step."""
        for hook in self._hooks:
            hook.remove()
        if self._stream:
            self._stream.synchronize()
        steps = [dict.fromkeys(PHASES, 0.0) for _ in self._steps]
        for seconds, marks in zip(steps, self._steps, strict=True):
            for (phase, start), (_, end) in pairwise(marks):
                seconds[phase] += start.elapsed_time(end) / 1000 if self._stream else end - start
        return steps

    def _now(self) -> Any:
        if self._stream:
            event = self._torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
            return event
        if self._device.type in ("mps", "xpu"):
            getattr(self._torch, self._device.type).synchronize()
        return perf_counter()


def by_phase(steps: list[dict[str, float]]) -> dict[str, list[float]]:
    return {phase: [round(max(0.0, step[phase]), 7) for step in steps] for phase in PHASES}
