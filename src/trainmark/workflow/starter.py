"""A study folder outside the checkout: making one, and running it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trainmark.paths import ASSETS, CONFIG_FILE
from trainmark.spec.errors import UserError, suggestion
from trainmark.study.arguments import for_snakemake

# With -P, so that no file in the study folder is taken for a module of trainmark's.
RUN_COMMAND = (sys.executable, "-P", "-m", "trainmark", "run")
TEMPLATES = ASSETS / "resources" / "templates"
_SNAKEFILE_OPTIONS = ("-s", "--snakefile")
_CORE_OPTIONS = ("-c", "--cores", "-j", "--jobs", "--profile")


def start_folder(directory: Path, template: str | None = None) -> dict[Path, bool]:
    """Each file of a study folder, and whether it was written rather than already there."""
    shipped = [ASSETS / "Snakefile", ASSETS / CONFIG_FILE, ASSETS / "config/README.md"]
    shipped += sorted((ASSETS / "profiles").rglob("*.yaml"))
    files = {source.relative_to(ASSETS): source.read_bytes() for source in shipped}
    if template is not None:
        files |= _template_files(template)
        config = directory / CONFIG_FILE
        if config.is_file() and config.read_bytes() != files[CONFIG_FILE]:
            raise UserError(f"{config} exists, and the template needs its own. Name a new folder.")
    written = {}
    for name, content in files.items():
        target = directory / name
        written[target] = not (target.exists() or target.is_symlink())
        if written[target]:
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
            except OSError as error:
                raise UserError(f"{target} cannot be written: {error.strerror}.") from error
    return written


def _template_files(name: str) -> dict[Path, bytes]:
    from trainmark.workflow.schema import schema_text

    known = sorted(folder.name for folder in TEMPLATES.glob("*/"))
    if name.lower() not in known:
        raise UserError(f"--template: unknown template '{name}'. {suggestion(name, known)}")
    sources = filter(Path.is_file, sorted((TEMPLATES / name.lower()).iterdir()))
    files = {Path(source.name): source.read_bytes() for source in sources}
    files[CONFIG_FILE] = files.pop(Path(CONFIG_FILE.name))
    return files | {CONFIG_FILE.with_name("schema.json"): schema_text().encode()}


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    def given(options: tuple[str, ...]) -> bool:
        return any(argument.startswith(options) for argument in arguments)

    if not given(_SNAKEFILE_OPTIONS) and not Path("Snakefile").is_file():
        raise UserError("there is no Snakefile here. Run `trainmark init` first.")
    cores = [] if given(_CORE_OPTIONS) else ["--cores", "all"]
    return [sys.executable, "-m", "snakemake", *cores, *for_snakemake(arguments)]
