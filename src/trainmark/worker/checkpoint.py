"""Saving a run so that another process can go on as if nothing had happened."""

import json
import zipfile
from dataclasses import asdict

import numpy as np

from trainmark.spec.files import atomic_file
from trainmark.spec.paths import RunFolder
from trainmark.worker.progress import Progress
from trainmark.worker.workload import State

KEPT = 2  # so that a damaged one has one to fall back on


def save(folder: RunFolder, progress: Progress, state: State) -> None:
    """A full disk costs the checkpoint, not the run."""
    try:
        with atomic_file(folder.checkpoint(progress.step)) as stream:
            np.savez(stream, *state, progress=json.dumps(asdict(progress)))
    except OSError as error:
        print(f"No checkpoint was saved at step {progress.step}: {error.strerror}.", flush=True)
        return
    for old in folder.checkpoints()[:-KEPT]:
        old.unlink(missing_ok=True)


def load_latest(
    folder: RunFolder, like: State, hardware: str | None
) -> tuple[Progress, State] | None:
    """The newest usable checkpoint. Later ones are removed, or they would outlive their betters."""
    for path in reversed(folder.checkpoints()):
        try:
            with np.load(path) as archive:
                progress = Progress.from_dict(json.loads(archive["progress"].item()))
                state = [archive[f"arr_{index}"] for index in range(len(like))]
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
