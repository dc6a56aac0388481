"""How far a run has come, and the checkpoints from which another process can go on with it."""

import json
import math
import shutil
import zipfile
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from trainmark.paths import RunFolder
from trainmark.records.record import Curve, History, Timing
from trainmark.spec.files import atomic_file
from trainmark.worker.workload import State, Workload

CHECKPOINTS_KEPT = 2  # so that a damaged one has one to fall back on


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


@dataclass
class Progress:
    started_at: str | None
    hardware: str | None
    timing: Timing
    history: History = field(default_factory=History)
    curve: Curve = field(default_factory=Curve)
    step: int = 0
    # The steps of the epoch under way, and of the curve's next point. They are summed only when
    # complete, so the results do not depend on where windows and checkpoints happened to fall.
    epoch_losses: list[float] = field(default_factory=list)
    epoch_metrics: list[float] = field(default_factory=list)
    curve_losses: list[float] = field(default_factory=list)
    epoch_s: float = 0.0
    training_s: float = 0.0
    waited_s: float = 0.0
    revision: int = 0
    sensors: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "Progress":
        parts = {"timing": Timing, "history": History, "curve": Curve}
        return cls(**raw | {name: part(**raw[name]) for name, part in parts.items()})

    @property
    def epoch(self) -> int:
        """The one under way, from 1."""
        return len(self.history.steps) + 1

    def time_as(self, in_turns: bool, least_s: float | None) -> None:
        """The windows of a checkpoint that was timed in the other way are not mixed in."""
        if bool(self.timing.in_turns) != in_turns:
            self.timing = replace(
                self.timing, window_steps=[], window_s=[], window_samples=[], window_tokens=[]
            )
        self.timing = replace(self.timing, in_turns=in_turns, least_s=least_s)

    def add_steps(self, losses: list[float], metrics: list[float], seconds: float) -> None:
        self.epoch_losses += losses
        self.epoch_metrics += metrics
        self.step += len(losses)
        self.epoch_s += seconds
        self.training_s += seconds

    def extend_curve(self, losses: list[float], steps_a_point: int, last: bool) -> None:
        self.curve_losses += losses
        while len(self.curve_losses) >= steps_a_point or (last and self.curve_losses):
            point = self.curve_losses[:steps_a_point]
            del self.curve_losses[:steps_a_point]
            self.curve.step.append(self.step - len(self.curve_losses))
            self.curve.loss.append(_mean(point))

    def end_epoch(
        self,
        rate: float | None,
        test: tuple[float, float] | None,
        has_metric: bool,
        most_steps: int | None = None,
    ) -> None:
        """Steps beyond `most_steps` belong to later epochs, which shared a window with this one."""
        history, losses = self.history, self.epoch_losses[:most_steps]
        seconds = self.epoch_s * (len(losses) / len(self.epoch_losses))
        history.steps.append(len(losses))
        history.epoch_s.append(seconds)
        history.learning_rate.append(rate)
        history.loss.append(_mean(losses))
        history.accuracy.append(_mean(self.epoch_metrics[:most_steps]) if has_metric else None)
        history.val_loss.append(finite(test[0]) if test else None)
        history.val_accuracy.append(finite(test[1]) if test and has_metric else None)
        del self.epoch_losses[: len(losses)], self.epoch_metrics[: len(losses)]
        self.epoch_s -= seconds


def _mean(values: list[float]) -> float | None:
    return finite(sum(values) / len(values))


def save_checkpoint(folder: RunFolder, progress: Progress, workload: Workload, rank: int) -> None:
    """Shards count only once the file beside them is there. A full disk does not end the run."""
    path = folder.checkpoint(progress.step)
    try:
        state = workload.to_checkpoint(folder.shards(path))  # every rank takes part
        if rank:
            return
        with atomic_file(path) as stream:
            np.savez(stream, *state, progress=json.dumps(asdict(progress)))
    except OSError as error:
        print(f"No checkpoint was saved at step {progress.step}: {error.strerror}.", flush=True)
        if rank:
            return
    for old in folder.checkpoints()[:-CHECKPOINTS_KEPT]:
        old.unlink(missing_ok=True)
    for shards in set(folder.root.glob("*.shards")) - set(map(folder.shards, folder.checkpoints())):
        shutil.rmtree(shards, ignore_errors=True)


def load_checkpoint(
    folder: RunFolder, workload: Workload, like: State, hardware: str | None
) -> tuple[Progress, State] | None:
    """The newest usable checkpoint. Later ones are removed, or they would outlive their betters."""
    for path in reversed(folder.checkpoints()):
        try:
            with np.load(path) as archive:
                progress = Progress.from_dict(json.loads(archive["progress"].item()))
                state = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
            if progress.hardware == hardware and len(state) == len(like):
                state = workload.from_checkpoint(state, folder.shards(path))
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            problem = f"is damaged ({error})"
        else:
            if progress.hardware != hardware:
                problem = f"was made on {progress.hardware}, whose timings must not be mixed in"
            elif [array.shape for array in state] != [array.shape for array in like]:
                problem = "holds other variables than this network has"
            else:
                return progress, state
        print(f"{path.name} {problem}; falling back to the one before it, if any.", flush=True)
        path.unlink(missing_ok=True)
    return None
