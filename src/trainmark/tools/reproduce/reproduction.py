"""Read the folder, say what would run, ask, run it in a new study folder, and compare."""

import json
import os
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic_core import to_jsonable_python

from trainmark.analysis.labels import one_line
from trainmark.analysis.load import load_results
from trainmark.analysis.summary import Summary, summarise
from trainmark.machine.hardware import probe
from trainmark.machine.locks import host_lock
from trainmark.paths import CONFIG_FILE, StudyFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.recipe.contents import RecipeFolder
from trainmark.recipe.secrets import with_home_folder
from trainmark.sections import tidy_key
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically
from trainmark.study.arguments import split_config
from trainmark.study.config import Device, StudyConfig
from trainmark.study.grid import known_name
from trainmark.study.load import load_config, parse_overrides
from trainmark.study.study import Study
from trainmark.study.yaml_file import read_yaml
from trainmark.tools.reproduce.child import Ended, run_child
from trainmark.tools.reproduce.earlier import measured_specs, needs_source, rebuilt_recipe
from trainmark.tools.reproduce.recipe import (
    Recipe,
    absent_hardware,
    find_data,
    keep_networks,
    map_devices,
    parse_pairs,
    private_datasets,
    read_recipe,
)
from trainmark.tools.reproduce.verdict import check, reproducible
from trainmark.tools.reproduce.view import page_html, terminal_lines
from trainmark.workflow.starter import RUN_COMMAND, start_folder

PAGE = "reproduction.html"
_WHERE = {"host": "with no container", "auto": "in a container if one works here"}
_HEADER = "# Written by `trainmark reproduce`, which writes it again each time.\n"


@dataclass(frozen=True)
class Request:
    """The last four are as they were typed."""

    folder: StudyFolder
    into: Path
    data: Sequence[str] = ()
    devices: Sequence[str] = ()
    sources: Sequence[str] = ()
    arguments: Sequence[str] = ()


def reproduce(request: Request, agrees: Callable[[], bool]) -> int:
    """Returns the exit status. Nothing is written or run until the user `agrees`."""
    into = request.into
    _check_place(request)
    original = summarise(load_results(request.folder))
    recipe, names = _recipe(request, original)
    files, pairs, others = split_config(request.arguments)
    layers = [Path(file).absolute() for file in files]
    stated = ChainMap(parse_overrides(pairs), *map(read_yaml, reversed(layers)), recipe.config)
    listing = _what_would_run(recipe, into, tidy_key(stated.get("runtime") or "auto"))
    print(*map(one_line, [*recipe.notes, *recipe.lacks]), *listing, sep="\n")
    if not agrees():
        raise UserError("nothing was run. Read the files above, then answer y or add --yes.")
    _set_up(recipe, into)
    with chdir(into), host_lock(exclusive=False):
        study = resolve_studies(load_config(layers, parse_overrides(pairs)))[0]
        folder = StudyFolder(study.folder.root.absolute())
    _check_data(recipe, study)
    if study.specs[0].rehearsal != original.manifest.rehearsal:
        raise UserError("a rehearsal and a full study cannot be compared. Leave `rehearse` out.")
    if folder.root.resolve() == request.folder.root.resolve():
        raise UserError("the new results would go into the original. Choose another `results`.")
    options = [*(f"--configfile={file}" for file in layers), *(f"--config={p}" for p in pairs)]
    (into / PAGE).unlink(missing_ok=True)  # its verdict is of an earlier run
    ended = _run([*options, *others], into)
    if ended.stopped_by:
        return 128 + ended.stopped_by
    if not folder.manifest.exists():
        raise UserError("the study did not start, so there is nothing to compare.")
    with host_lock(exclusive=False):
        here, notes = summarise(load_results(folder)), [*recipe.notes, *recipe.lacks]
        found = check(original, here, names, notes, run_failed=ended.exit_status != 0)
    write_atomically(into / PAGE, page_html(found, os.path.relpath(folder.report, into)))
    print("", *terminal_lines(found), f"Page: {into / PAGE}", sep="\n")
    return found.exit_status


def _check_place(request: Request) -> None:
    into, config = request.into, request.into / CONFIG_FILE
    if into.exists() and not into.is_dir():
        raise UserError(f"--into {into} is a file. Name a new folder.")
    if request.folder.root.resolve().is_relative_to(into.resolve() / "results"):
        raise UserError(f"--into {into} holds the original as its results. Name a new folder.")
    is_ours = config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    if not is_ours and (config.exists() or (into / "Snakefile").exists()):
        raise UserError(f"--into {into} is already a study folder. Name a new folder.")


def _recipe(request: Request, original: Summary) -> tuple[Recipe, dict[str, str]]:
    """With the new name of each profile."""
    if not (rows := reproducible(original)):
        raise UserError(f"{request.folder.root} has no cell that trainmark measured as ok.")
    stored = RecipeFolder(request.folder)
    if stored.root.exists():
        parse_pairs("--source", request.sources, [])
        recipe = read_recipe(stored, request.into)
    else:
        own = [spec.cell.network for spec in measured_specs(original.results) if needs_source(spec)]
        recipe = rebuilt_recipe(original.results, parse_pairs("--source", request.sources, own))
    find_data(recipe, parse_pairs("--data", request.data, private_datasets(recipe)), request.into)
    if {row.of.cell.network for row in rows} <= recipe.left_out:
        raise UserError(one_line(" ".join(["no cell can run here.", *recipe.lacks])))
    keep_networks(recipe, {row.of.cell.network for row in original.rows} - recipe.left_out)
    # Lowering `repeats` afterwards leaves the further runs in the original's tables.
    repeats = recipe.study.get("repeats", StudyConfig.model_fields["repeats"].default)
    measured = 1 + max(run.record.spec.repeat for row in rows for run in row.of.counted)
    if isinstance(repeats, int) and measured > repeats and "search" not in recipe.study:
        recipe.study["repeats"] = measured
    here = probe()
    chosen = parse_pairs("--device", request.devices, recipe.config.get("devices", {}))
    names = map_devices(recipe, {old: _own_profile(new) for old, new in chosen.items()}, here)
    used = {row.of.cell.device for row in rows} & names.keys()
    if not recipe.config.get("rehearse"):
        recipe.notes += absent_hardware(recipe, {old: names[old] for old in sorted(used)}, here)
    return recipe, names


def _own_profile(name: str) -> Device:
    profiles = load_config().devices
    return profiles[known_name(name, profiles, "--device", "profile")]


def _what_would_run(recipe: Recipe, into: Path, runtime: str) -> Iterator[str]:
    """Every setting that can name code is shown whole, whichever key it is under."""
    config = recipe.config
    networks = {n: v for n, v in config.get("networks", {}).items() if n not in recipe.left_out}
    items = [f"the file {path} ({path.stat().st_size:,} bytes)" for path in recipe.files.values()]
    items += [f"network {name}: {_shown(entry)}" for name, entry in networks.items()]
    items += [
        f"dataset {name}: {_shown(entry)}"
        for name, entry in config.get("datasets", {}).items()
        if entry.get("path")
    ]
    items += [f"the image {d['image']}" for d in config["devices"].values() if "image" in d]
    items += [f"images.{key}: {value}" for key, value in config.get("images", {}).items()]
    items.append(f"the grid {_shown(recipe.study['grid'])}")
    where = _WHERE.get(runtime, f"under {runtime}")
    if runtime == "auto" and any("command" in entry for entry in networks.values()):
        where += ", but a command with no container"
    yield one_line(f"This runs the study '{config['run'][0]}' in {into}, as you and {where}:")
    yield from (f"  {one_line(item)}" for item in items)


def _shown(settings: dict[str, object]) -> str:
    return json.dumps(settings, ensure_ascii=False)


def _set_up(recipe: Recipe, into: Path) -> None:
    try:
        text = yaml.safe_dump(to_jsonable_python(recipe.config), sort_keys=False)
        write_atomically(into / CONFIG_FILE, _HEADER + text)
        start_folder(into)
        for place, source in recipe.files.items():
            target, content = into / place, with_home_folder(source.read_bytes())
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
                shutil.copymode(source, target)
            elif target.read_bytes() != content:
                raise UserError(f"{target} exists, and differs from {source}. It is left as it is.")
    except OSError as error:
        raise UserError(f"{error.filename or into} cannot be written: {error.strerror}.") from error


def _check_data(recipe: Recipe, study: Study) -> None:
    here = {spec.cell.network: spec.data.digest for spec in study.specs}
    for name, origins in private_datasets(recipe).items():
        for origin in origins:
            for found in {here[n] for n in origin.networks if n in here} - {origin.sha256}:
                raise UserError(
                    f"these files are not the dataset '{name}' that was measured: their checksum "
                    f"is {found[:12]}, not {origin.sha256[:12]}. Add --data {name}=PATH for the "
                    f"right files, or --config datasets.{name}.KEY=VALUE to read them otherwise."
                )


def _run(arguments: list[str], into: Path) -> Ended:
    print(f"Running in {into}. The paths that it prints start there.", flush=True)
    return run_child([*RUN_COMMAND, *arguments], into)
