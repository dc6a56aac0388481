"""A job: all that is needed to measure one run, fixed when the run is planned."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainmark.paths import RunFolder, StudyFolder
from trainmark.records.record import Launch
from trainmark.spec.home import each_text, with_home, without_home
from trainmark.spec.run import RunSpec

# The worker's exit status once SIGTERM has made it save a checkpoint and stop. It exits with 0
# whenever it has written a draft record, whatever that record's status.
INTERRUPTED = 75
# What a run that takes turns asks its launcher for.
Stage = Literal["load", "train", "examine", "audit"]


@dataclass(frozen=True)
class Job:
    """Paths are absolute. The spec has aliases for its secrets."""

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
    interleaved: bool = False  # its windows are cut as turns, even if it runs alone
    takes_turns: bool = False  # with other runs, as its launcher has arranged
    starts_early: bool = False  # a command that is known to fit beside those runs
    is_audited: bool = True  # of a command
    patience_s: float | None = None  # with a command that is idle, or never updates
    # Those that Snakemake or the launcher changes, as the caller had them. None was not set.
    callers_variables: dict[str, str | None] = field(default_factory=dict)
    stall_s: float = 1800.0
    least_timed_s: float | None = None  # a shorter training is followed by more timed steps

    # Only the launcher reads the rest.
    launch: Launch = field(default_factory=Launch)  # for the record; completed as a worker starts
    supersedes: list[str] = field(default_factory=list)  # the run's records when it was planned
    image: str | None = None  # the file that describes a built image or environment
    python: str | None = None  # the user's own, which runs the worker on the host
    network: dict[str, Any] = field(default_factory=dict)  # the config's keys that name its files
    may_fail: bool = False  # without failing the workflow
    cpus: int | None = None  # that the profile asks for by number
    is_submitted: bool = False  # to SLURM, by trainmark
    takes_every_gpu: bool = False  # of its nodes, as the cluster does not hand GPUs out

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.run_dir))

    @property
    def study(self) -> StudyFolder:
        return StudyFolder(Path(self.run_dir).parents[1])

    @property
    def title(self) -> str:
        return f"{self.study.root.name}: {self.spec.cell.name} repeat {self.spec.repeat}"

    @property
    def log(self) -> Path:
        """Of all attempts, one after the other."""
        return self.study.logs / f"{self.run.root.name}.log"

    def to_dict(self) -> dict[str, Any]:
        return asdict(each_text(self, without_home, but=RunSpec))

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "Job":
        raw = dict(raw, spec=RunSpec.from_dict(raw["spec"]), launch=Launch(**raw.get("launch", {})))
        return each_text(cls(**raw), with_home, but=RunSpec)

    @classmethod
    def read(cls, path: Path) -> "Job":
        return cls.from_dict(json.loads(path.read_text()))
