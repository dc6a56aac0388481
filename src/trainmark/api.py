"""`trainmark.load` and `trainmark.run`, for scripts and notebooks."""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd
import yaml
from pydantic_core import PydanticSerializationError, to_jsonable_python

from trainmark.analysis.answer import answers
from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise
from trainmark.paths import ASSETS, StudyFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.report.tables.csv_files import Csv, runs_csv, summary_csv, write_csv_files
from trainmark.sections import tidy_key
from trainmark.spec.errors import UserError, counted, suggestion
from trainmark.study.load import load_config
from trainmark.study.yaml_file import read_yaml
from trainmark.workflow.starter import RUN_COMMAND

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLOSING_LINES = 12


class StudyResults:
    """A study as its records stood when it was loaded. The columns are those of its CSV files."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._summary = summarise(load_results(StudyFolder(self.folder)))
        for problem in self._summary.results.problems:
            warnings.warn(f"In {self.folder}, {problem}", stacklevel=3)

    def __repr__(self) -> str:
        return f"<StudyResults {self.folder}: {counted(len(self._summary.rows), 'cell')}>"

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each cell."""
        return _typed(summary_csv(self._summary))

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row for each run."""
        return _typed(runs_csv(self._summary))

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each epoch of each run."""
        # Or a device called 4090 would become a number, and one called NA would be lost.
        texts = {
            name: str
            for name in self.runs
            if pd.api.types.is_string_dtype(self.runs[name].dropna())
        }
        with TemporaryDirectory() as scratch:
            write_csv_files(self._summary, Path(scratch))
            path = Path(scratch, "history.csv")
            return pd.read_csv(path, dtype=texts, keep_default_na=False, na_values=[""])

    @property
    def answer(self) -> str:
        """The sentences that open the report."""
        found = answers(self._summary)
        return "\n".join(f"{each.network}: {' '.join(each.paragraphs)}" for each in found)

    @cached_property
    def figure_names(self) -> list[str]:
        """Of the figures that this study's records support."""
        return list(self._drawn(None))

    def figure(self, name: str) -> "Figure":
        """A new matplotlib figure, such as "throughput". It shows itself in a notebook."""
        if figure := self._drawn(name).get(name):
            return figure
        hint = suggestion(name, self.figure_names) if self.figure_names else "It has none yet."
        raise UserError(f"{self.folder} has no figure '{name}'. {hint}")

    def _drawn(self, only: str | None) -> "dict[str, Figure]":
        from trainmark.report.figures.canvas import paper_style
        from trainmark.report.figures.catalogue import drawings

        with paper_style():
            return {each.name: each.figure for each in drawings(self._summary, only)}


def load(folder: str | os.PathLike[str]) -> StudyResults:
    """Read a study's folder, such as results/quick. It writes nothing there."""
    return StudyResults(folder)


def run(
    config: str | os.PathLike[str] | Mapping[str, Any], arguments: Sequence[str] = ()
) -> dict[str, StudyResults]:
    """Train what has no record yet, as `trainmark run --configfile` does in the working folder.

    A config that has `studies` but no `run` runs those studies. `arguments` go to Snakemake.
    """
    layer = _layer(config)
    studies = resolve_studies(load_config(overrides=layer))
    # In the working folder, since a cluster's nodes read the config files again.
    Path(".snakemake").mkdir(exist_ok=True)
    with NamedTemporaryFile("w", dir=".snakemake", suffix=".yaml") as file:
        yaml.safe_dump(layer, file, sort_keys=False)
        file.flush()
        _relay([*arguments, "--snakefile", str(ASSETS / "Snakefile"), "--configfile", file.name])
    return {study.name: load(study.folder.root.absolute()) for study in studies}


def _layer(config: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        config = read_yaml(Path(config).expanduser())
    try:
        layer: dict[str, Any] = to_jsonable_python(dict(config))
    except PydanticSerializationError as error:
        raise UserError(f"A config holds only text, numbers, lists and dicts. {error}.") from error
    given = {tidy_key(key): value for key, value in layer.items()}
    if "run" not in given and isinstance(given.get("studies"), dict) and given["studies"]:
        layer["run"] = list(given["studies"])
    return layer


def _relay(arguments: list[str]) -> None:
    """Line by line through `print`, which is what a notebook shows."""
    lines = []
    with subprocess.Popen(
        [*RUN_COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,  # so that an interrupt reaches it once, as a second would kill the run
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                lines.append(line)
                print(line, end="", flush=True)
        except KeyboardInterrupt:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            sys.stdout.writelines(process.stdout)
            raise
    if process.returncode:
        causes = [line for line in lines if line.startswith("trainmark: ") or " Log: " in line]
        raise UserError(
            "The workflow did not finish. trainmark.load reads the runs that did.\n"
            + "".join((causes or lines)[-_CLOSING_LINES:]).rstrip()
        )


def _typed(table: Csv) -> pd.DataFrame:
    """What was not measured is NaN, also where a whole column is."""
    frame = pd.DataFrame(table.rows, columns=table.header, dtype=object)
    empty = [name for name in frame if frame[name].isna().all()]
    return frame.astype(dict.fromkeys(empty, float)).infer_objects()
