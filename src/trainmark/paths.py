"""Where everything is: the files that ship with trainmark, and those of a study folder."""

from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries workflow/, config/, profiles/, containers/, envs/ and resources/ inside the
# package; a checkout has them at its root.
ASSETS = PACKAGE / "assets" if (PACKAGE / "assets").is_dir() else PACKAGE.parents[1]
CONFIG_FILE = Path("config/config.yaml")


@dataclass(frozen=True)
class StudyFolder:
    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "study.json"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def tables(self) -> Path:
        return self.root / "tables"

    @property
    def figures(self) -> Path:
        return self.root / "figures"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def forecast(self) -> Path:
        return self.root / "forecast"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def traces(self) -> Path:
        return self.root / "traces"

    @property
    def work(self) -> Path:
        """The folders of runs that are under way: nothing that a finished study needs."""
        return self.root / ".work"


@dataclass(frozen=True)
class RunFolder:
    """The files through which a launcher and its worker talk. It outlives a killed attempt."""

    root: Path

    @property
    def job(self) -> Path:
        return self.root / "job.json"

    @property
    def draft(self) -> Path:
        """The worker's record, which the launcher completes and stores."""
        return self.root / "draft.json"

    @property
    def heartbeat(self) -> Path:
        """Touched whenever the worker has made progress. It may hold the seconds left."""
        return self.root / "heartbeat"

    @property
    def trace(self) -> Path:
        return self.root / "trace.json"

    @property
    def turn_wanted(self) -> Path:
        """A pipe from a worker that takes turns."""
        return self.root / "turn-wanted"

    @property
    def turn_granted(self) -> Path:
        """And one to it."""
        return self.root / "turn-granted"

    def contradiction(self, rank: int) -> Path:
        return self.root / f"rank-{rank}.contradiction"

    def checkpoint(self, step: int) -> Path:
        return self.root / f"checkpoint-{step:012d}.npz"

    def shards(self, checkpoint: Path) -> Path:
        """The folder beside it, with each rank's part of a sharded model."""
        return checkpoint.with_suffix(".shards")

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.root.glob("checkpoint-*.npz"))
