"""The options of `trainmark fleet`. It imports the rest only when it is called."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.spec.errors import UserError
from trainmark.tools.conventions import AsJson, Threshold, plain_errors

commands = typer.Typer()


class DecimalMark(StrEnum):
    point = "point"
    comma = "comma"


def _of_a_table(help_text: str, metavar: str | None = "COL") -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        help=help_text, metavar=metavar, rich_help_panel="For a table"
    )
    return option


@commands.command()
def fleet(
    source: Annotated[Path, typer.Argument(metavar="RESULTS/STUDY | FILE.csv")],
    threshold: Threshold = 5.0,
    as_json: AsJson = False,
    into: Annotated[
        Path | None,
        typer.Option(help="Where to write. By default RESULTS/STUDY/fleet, or ./FILE-fleet."),
    ] = None,
    only_nodes: Annotated[
        str | None,
        typer.Option(metavar="LIST", help=r"Compare only these, such as gpu\[01-08,12],big1."),
    ] = None,
    node: Annotated[
        str | None, _of_a_table("The node's name. Several columns join with -.", "COL[,COL]")
    ] = None,
    unit: Annotated[str | None, _of_a_table("The GPU's name, or its index on the node.")] = None,
    time: Annotated[str | None, _of_a_table("A measurement of which less is better.")] = None,
    rate: Annotated[str | None, _of_a_table("A measurement of which more is better.")] = None,
    model: Annotated[
        str | None, _of_a_table("Compare only rows that are equal in these.", "COL[,COL]")
    ] = None,
    same_model: Annotated[
        bool,
        typer.Option("--same-model", help="All cards are alike.", rich_help_panel="For a table"),
    ] = False,
    encoding: Annotated[str | None, _of_a_table("If it is not UTF-8.", "NAME")] = None,
    decimal: Annotated[DecimalMark | None, _of_a_table("If 1,234 is unclear.", None)] = None,
) -> None:
    """Name slow nodes and GPUs. Exit 0: none; 1: some; 3: too noisy to tell."""
    with plain_errors(), host_lock(exclusive=False):
        from trainmark.tools.fleet.from_study import study_fleet
        from trainmark.tools.fleet.from_table import Columns, read_fleet
        from trainmark.tools.fleet.view import run_fleet

        if source.is_dir():
            if any([node, unit, time, rate, model, same_model, encoding, decimal]):
                raise UserError(f"{source} is a folder, and has no columns to name. Drop them.")
            timings, default = study_fleet(StudyFolder(source)), source / "fleet"
        elif not source.exists():
            raise UserError(f"{source} does not exist. Name a study folder or a CSV file.")
        elif node and unit and (value := time or rate) and not (time and rate):
            columns = Columns(
                _listed(node),
                unit,
                value,
                bool(rate),
                _listed(model),
                decimal,
                encoding,
                same_model,
            )
            timings, default = read_fleet(source, columns), Path(f"{source.stem}-fleet")
        else:
            raise UserError(
                f"name the columns of {source} with --node, --unit, and one of --time and --rate."
            )
        if only_nodes is not None:
            timings = timings.on_nodes(only_nodes)
        raise typer.Exit(run_fleet(timings, source, into or default, threshold, as_json))


def _listed(names: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",")) if names else ()
