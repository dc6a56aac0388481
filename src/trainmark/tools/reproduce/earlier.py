"""A config made from the records, for a folder that an earlier release wrote with no recipe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainmark.analysis.load import Results
from trainmark.data import datasets
from trainmark.data.builtin import BUILTINS
from trainmark.recipe.contents import DataOrigin
from trainmark.recipe.write import Places, absolute
from trainmark.sections import Dataset
from trainmark.spec.cell import FIRST_AXES, Cell
from trainmark.spec.errors import UserError
from trainmark.spec.run import DataSpec, RunSpec
from trainmark.study.config import Device, Network, StudyConfig
from trainmark.study.grid import expand
from trainmark.study.sources import identify_with_files
from trainmark.tools.reproduce.recipe import Recipe

NO_RECIPE = (
    "The folder has no recipe/, as an earlier trainmark wrote it. It lacks the config, the source "
    "files and the locks, so the study is rebuilt from its records."
)


def measured_specs(results: Results) -> list[RunSpec]:
    return [row.runs[0].record.spec for row in results.cells if row.runs and not row.imported]


def needs_source(spec: RunSpec) -> bool:
    function = spec.network.function
    return spec.network.saved or bool(function and ":" not in function)


def rebuilt_recipe(results: Results, sources: Mapping[str, str]) -> Recipe:
    manifest, specs = results.manifest, measured_specs(results)
    if manifest.rehearsal:
        raise UserError("the folder is a rehearsal with no recipe. Reproduce the full study.")
    if any(spec.least_format > 1 for spec in specs):
        raise UserError("the folder's recipe/ is missing. Ask for the whole folder.")
    if any(spec.training != specs[0].training or spec.seed != specs[0].seed for spec in specs):
        raise UserError("the folder has no recipe, and its records are of several studies.")
    config: dict[str, Any] = {"run": [manifest.name], "datasets": {}, "networks": {}}
    recipe = Recipe(config, notes=[NO_RECIPE])
    config["devices"] = {spec.cell.device: _device(spec) for spec in specs}
    if all(run.record.launch.runtime in ("host", None) for c in results.cells for run in c.runs):
        config["runtime"] = "host"
    by_network = {spec.cell.network: spec for spec in specs}
    for name, spec in by_network.items():
        _add_network(recipe, name, spec, sources.get(name))
        _add_dataset(recipe, name, spec.data)
    training = specs[0].training
    optimizer = {key: value for key, value in asdict(training.optimizer).items() if value}
    study = {key: value for key, value in asdict(training).items() if value is not None} | {
        "description": manifest.description,
        "dataset": {name: spec.data.name for name, spec in by_network.items()},
        "optimizer": optimizer,
        "seed": specs[0].seed,
        "repeats": 1 + max(r.record.spec.repeat for c in results.cells for r in c.runs),
        "target_accuracy": manifest.target_accuracy,
        "target": manifest.target and asdict(manifest.target),
        "labels": manifest.labels,
        "figures": asdict(manifest.layout),
    }
    cells = [spec.cell for spec in specs]
    study["grid"] = {axis: list(dict.fromkeys(c.value(axis) for c in cells)) for axis in FIRST_AXES}
    study["exclude"] = _gaps(study, config["devices"], cells)
    if any(all(c.levels.get(a) == v for a, v in manifest.baseline.items()) for c in cells):
        study["baseline"] = {axis: [value] for axis, value in manifest.baseline.items()}
    config["studies"] = {manifest.name: study}
    return recipe


def _device(spec: RunSpec) -> dict[str, Any]:
    shape = asdict(spec.shape)
    return {key: shape[key] for key in Device.model_fields if shape.get(key) is not None}


def _gaps(study: dict[str, Any], devices: dict[str, Any], cells: list[Cell]) -> list[Any]:
    profiles = {name: Device.model_validate(device) for name, device in devices.items()}
    whole = expand(StudyConfig.model_validate(study), profiles, study["grid"]["network"]).cells
    absent = [cell for cell in whole if cell not in set(cells)]
    return [{axis: [cell.value(axis)] for axis in FIRST_AXES} for cell in absent]


def _add_network(recipe: Recipe, name: str, spec: RunSpec, file: str | None) -> None:
    network = spec.network
    stated = {key: getattr(network, key) for key in ("args", "loss", "metric", "pixels")}
    entry = {key: value for key, value in stated.items() if value}
    if not needs_source(spec):
        application = network.application and f"keras.applications.{network.application}"
        if source := network.builtin or application or network.function:
            recipe.config["networks"][name] = {"source": source, **entry}
        return
    source = str(file) if network.saved else f"{file}:{network.function}"
    recipe.config["networks"][name] = {"source": source if file else name, **entry}
    if file is None:
        lack = f"The source of network '{name}' is not here. Ask for it, and add --source {name}="
        recipe.lacks[lack + ("FILE.keras." if network.saved else "FILE.py.")] = [name]
        return
    found, _, files = identify_with_files(Network(source=source))
    if found.digest != network.digest:
        recipe.notes.append(f"{file} is not the source that was measured: its checksum differs.")
    places = Places(map(absolute, files))
    recipe.files |= {str(places.of(absolute(each))): each for each in files}
    recipe.config["networks"][name]["source"] = places.rewritten(source)


def _add_dataset(recipe: Recipe, network: str, data: DataSpec) -> None:
    recipe.datasets.setdefault(data.name, DataOrigin("", data.digest)).networks.append(network)
    if data.name in BUILTINS and BUILTINS[data.name].spec.digest == data.digest:
        return
    from_files = {"path": "", **({} if data.classes else {"classes": 0})}
    recipe.config["datasets"][data.name] = _as_synthetic(data) or from_files


def _as_synthetic(data: DataSpec) -> dict[str, Any] | None:
    """Its digest is that of its settings, so a guess at them can be proven right."""
    for dtype in ("float32", "uint8", "int32") if data.classes and data.input_shape else ():
        counts = {key: getattr(data, key) for key in ("classes", "train_samples", "test_samples")}
        entry = {"synthetic": {"shape": list(data.input_shape), "dtype": dtype, **counts}}
        with suppress(UserError):  # too large to be synthetic
            if datasets.describe("", Dataset.model_validate(entry), Path()).digest == data.digest:
                return entry
    return None
