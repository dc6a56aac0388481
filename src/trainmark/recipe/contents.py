"""The layout of results/<study>/recipe/, and its list of contents."""

from dataclasses import dataclass, field
from pathlib import Path

from trainmark.paths import StudyFolder


@dataclass(frozen=True)
class RecipeFolder:
    study: StudyFolder

    @property
    def root(self) -> Path:
        return self.study.root / "recipe"

    @property
    def contents(self) -> Path:
        return self.root / "contents.json"

    @property
    def config(self) -> Path:
        """Of this study alone. Its paths start at `files`, but for those of datasets."""
        return self.root / "config.yaml"

    @property
    def files(self) -> Path:
        return self.root / "files"

    @property
    def locks(self) -> Path:
        return self.root / "locks"


@dataclass(frozen=True)
class DataOrigin:
    """The data itself is never copied, as it may be private."""

    origin: str  # "built in", "synthetic", or the path that the config gave
    sha256: str  # the dataset's identity in the records
    downloads: dict[str, str] = field(default_factory=dict)  # each address, and its file's SHA-256
    networks: list[str] = field(default_factory=list)  # that train on it


@dataclass(frozen=True)
class SourceFile:
    sha256: str | None  # None for a secret, which its checksum could give away
    networks: list[str] = field(default_factory=list)  # that need it
    withheld: str = ""  # why the folder has no copy


@dataclass(frozen=True)
class Secret:
    use: str  # such as "--token" or "env.WANDB_API_KEY"
    networks: list[str] = field(default_factory=list)  # that need it


@dataclass(frozen=True, kw_only=True)
class Contents:
    format: int = 1
    datasets: dict[str, DataOrigin] = field(default_factory=dict)
    files: dict[str, SourceFile] = field(default_factory=dict)  # by their path under files/
    notes: list[str] = field(default_factory=list)  # what else was left out
    secrets: dict[str, Secret] = field(default_factory=dict)  # by their alias in the config
