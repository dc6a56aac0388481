"""What all commands do alike: their errors, their options and the folders that they write."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from trainmark.spec.errors import UserError
from trainmark.spec.files import atomic_file
from trainmark.stats.intervals import Estimate
from trainmark.study.arguments import split_config

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFiles = Annotated[
    list[Path] | None, typer.Option("--configfile", "--configfiles", help="A config to merge in.")
]
ConfigPairs = Annotated[
    list[str] | None, typer.Option("--config", "-C", help="KEY=VALUE, one or more.")
]
_MARK = "written_by"


class KeepingOrder(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """As in Snakemake, one --config or --configfile may be followed by several values."""
        files, pairs, others = split_config(args)
        options = [*(f"--configfile={f}" for f in files), *(f"--config={p}" for p in pairs)]
        return super().parse_args(ctx, [*options, *others])


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with 2, as the commands that give a verdict have their own meanings for 1 and 3."""
    try:
        yield
    except UserError as error:
        typer.echo(f"trainmark: {error}", err=True)
        raise typer.Exit(2) from None


def _percentage(value: float) -> float:
    with plain_errors():
        if not 0 < value < float("inf"):
            raise UserError(f"--threshold {value:g}: give a percentage above 0, such as 5.")
    return value


Threshold = Annotated[
    float, typer.Option(help="The slowdown that counts, in percent.", callback=_percentage)
]


def marked_json(command: str, content: Mapping[str, object]) -> str:
    return json.dumps({_MARK: f"trainmark {command}", **content}, indent=2, allow_nan=False) + "\n"


def ratio_fields(ratio: Estimate | None) -> dict[str, float | None]:
    values = (ratio.value, ratio.low, ratio.high) if ratio else (None, None, None)
    return dict(zip(("ratio", "ratio_low", "ratio_high"), values, strict=True))


def write_folder(
    folder: Path, command: str, files: Mapping[str, bytes], source: Path | None = None
) -> None:
    """Only the same command's files are replaced, and `<command>.json` shows that they are."""
    try:
        ours = _is_ours(folder / f"{command}.json", command)
        for path in (folder / name for name in files):
            if path.exists() and (not ours or (source and path.samefile(source))):
                raise UserError(f"{path} would be overwritten. Choose another folder with --into.")
        # The mark comes first, so that an interrupted command can be run again.
        for name in sorted(files, key=lambda name: name != f"{command}.json"):
            with atomic_file(folder / name) as stream:
                stream.write(files[name])
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written ({error.strerror}). Choose another folder with --into."
        ) from error


def _is_ours(path: Path, command: str) -> bool:
    opening = marked_json(command, {}).rstrip("\n}").encode()
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(opening)) == opening
