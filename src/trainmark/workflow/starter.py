"""A study folder outside the checkout: making one, and running it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trainmark.spec.errors import UserError
from trainmark.spec.paths import ASSETS, CONFIG_FILE
from trainmark.study.arguments import for_snakemake

# With -P, so that no file in the study folder is taken for a module of trainmark's.
RUN_COMMAND = (sys.executable, "-P", "-m", "trainmark", "run")
_SNAKEFILE_OPTIONS = ("-s", "--snakefile")
_CORE_OPTIONS = ("-c", "--cores", "-j", "--jobs", "--profile")


def start_folder(directory: Path) -> dict[Path, bool]:
    """Each file of a study folder, and whether it was written rather than already there."""
    shipped = [ASSETS / "Snakefile", ASSETS / CONFIG_FILE, ASSETS / "config/README.md"]
    shipped += sorted((ASSETS / "profiles").rglob("*.yaml"))
    written = {}
    for source in shipped:
        target = directory / source.relative_to(ASSETS)
        written[target] = not (target.exists() or target.is_symlink())
        if written[target]:
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(source.read_bytes())
            except OSError as error:
                raise UserError(f"{target} cannot be written: {error.strerror}.") from error
    return written


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    def given(options: tuple[str, ...]) -> bool:
        return any(argument.startswith(options) for argument in arguments)

    if not given(_SNAKEFILE_OPTIONS) and not Path("Snakefile").is_file():
        raise UserError("there is no Snakefile here. Run `trainmark init` first.")
    cores = [] if given(_CORE_OPTIONS) else ["--cores", "all"]
    return [sys.executable, "-m", "snakemake", *cores, *for_snakemake(arguments)]
