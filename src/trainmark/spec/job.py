"""What a worker process is handed: a spec, where its files are, and choices outside the hash."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from trainmark.spec.home import each_text, with_home, without_home
from trainmark.spec.run import RunSpec

# The worker's exit status once SIGTERM has made it save a checkpoint and stop. It exits with 0
# whenever it has written a draft record, whatever that record's status.
INTERRUPTED = 75
# The variable that tells `timed`, in a user's script, where the worker listens.
STOPWATCH = "TRAINMARK_STOPWATCH"
# What a run that takes turns asks for next: to load and warm up, to train, or to be examined.
Stage = Literal["load", "train", "examine", "audit"]


@dataclass(frozen=True)
class Job:
    """Paths are as the worker sees them. The spec has aliases for its secrets."""

    spec: RunSpec
    data_dir: str  # holds x_train.npy, y_train.npy, x_test.npy and y_test.npy
    run_dir: str  # a paths.RunFolder, shared by all nodes of a run
    source: str | None = None  # the user's Python or .keras file, or the top of their module
    trace: bool = False
    measure_ceiling: bool = False
    checkpoint_s: float = 300.0
    device_data_mb: float | None = None  # in place of the spec's, in a job written by hand
    tpu_address: str | None = None
    files: list[str] = field(default_factory=list)  # all that the hash of the source covers
    workdir: str | None = None  # from which the source's relative paths start
    interleaved: bool = False  # its study's runs are timed in turns, with company or without
    takes_turns: bool = False  # with other runs, as its launcher tells it through the run folder
    least_timed_s: float | None = None  # a shorter training is followed by more timed steps

    def to_json(self) -> str:
        return json.dumps(asdict(each_text(self, without_home, but=RunSpec)))

    @classmethod
    def read(cls, path: Path) -> "Job":
        raw = json.loads(path.read_text())
        job = cls(**raw | {"spec": RunSpec.from_dict(raw["spec"])})
        return each_text(job, with_home, but=RunSpec)
