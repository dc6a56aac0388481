"""A ticket: all that the job of one run needs, fixed when the run was planned."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from trainmark.launch.runtimes import Image
from trainmark.spec.home import each_text, with_home, without_home
from trainmark.spec.job import Job
from trainmark.spec.paths import RunFolder, StudyFolder
from trainmark.spec.run import RunSpec


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """Paths are absolute."""

    job: Job
    study_dir: str
    invocation: str
    supersedes: list[str] = field(default_factory=list)
    image_receipt: str | None = None  # None on the host
    network_source: str | None = None  # as the config writes it
    stall_s: float = 1800.0
    commit: str | None = None
    memory_request_mb: int | None = None
    cpus: int | None = None  # that the profile asks for by number
    inputs: list[str] = field(default_factory=list)  # the receipts of its data and image
    slurm: dict[str, int | str] | None = None  # Snakemake resources, if the run is submitted
    earlier_job: str | None = None  # which an invocation that died submitted for this run
    network_files: list[str] = field(default_factory=list)  # as the config writes them
    takes_every_gpu: bool = False  # of its nodes, as the cluster does not hand GPUs out
    python: str | None = None  # the user's own, which runs the worker on the host
    network_command: str | None = None  # as the config writes it
    wait_s: float = 600.0  # for its node, if it is pinned to one
    company: list[str] = field(default_factory=list)  # the tickets' files of the runs that it leads
    led_by: str | None = None  # the name of the ticket whose job measures this run too

    @property
    def name(self) -> str:
        return f"{self.job.spec.key}-{self.job.spec.repeat}"

    @property
    def title(self) -> str:
        return f"{self.folder.root.name}: {self.job.spec.cell.name} repeat {self.job.spec.repeat}"

    @property
    def folder(self) -> StudyFolder:
        return StudyFolder(Path(self.study_dir))

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.job.run_dir))

    @property
    def log(self) -> Path:
        """Of all attempts, one after the other."""
        return self.folder.logs / f"{self.name}.log"

    def image(self) -> Image | None:
        return Image.read(Path(self.image_receipt)) if self.image_receipt else None

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(each_text(self, without_home, but=RunSpec)))

    @classmethod
    def read(cls, path: Path) -> "Ticket":
        return each_text(msgspec.json.decode(path.read_bytes(), type=cls), with_home, but=RunSpec)
