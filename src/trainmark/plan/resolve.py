"""From a Config to the studies that it asks for, checked before any job starts."""

import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmark.data import datasets
from trainmark.paths import StudyFolder
from trainmark.plan.rehearsal import rehearsal_of
from trainmark.sections import SEQUENCE_LENGTH, Dataset
from trainmark.spec.cell import AXES, COUNTED, DOTTED, LARGEST, OF_COMMANDS, Cell, as_level
from trainmark.spec.commands import placeholders
from trainmark.spec.errors import UserError
from trainmark.spec.metrics import direction_of
from trainmark.spec.run import (
    ALL_REDUCE,
    NO_DATA,
    DataSpec,
    NetworkSpec,
    Optimizer,
    RunSpec,
    Training,
)
from trainmark.study.config import Config, StudyConfig
from trainmark.study.grid import expand, known_name
from trainmark.study.networks import KNOWN, Identified, check_placeholders, identified, with_lora
from trainmark.study.study import Study

_DEFAULT_RATES = {"sgd": 0.01, "adam": 0.001, "adamw": 0.001, "none": 0.0, "model": 0.0}
_ADAMW_DECAY = 0.01


def resolve_studies(config: Config, weights: bool = True) -> list[Study]:
    """Without `weights`, no pretrained ones are fetched, and the studies cannot be run."""
    studies, cache = [], Path(config.cache).expanduser()
    for name in dict.fromkeys(
        known_name(name, config.studies, "run", "study") for name in config.run
    ):
        with _within(f"study '{name}'"):
            study = _resolve(name, config, cache, weights)
            studies.append(rehearsal_of(study, cache) if config.rehearse else study)
    return studies


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}, {error}") from error


def _resolve(name: str, config: Config, cache: Path, weights: bool) -> Study:
    settings = config.studies[name]
    known_networks = list(dict.fromkeys([*config.networks, *KNOWN]))

    @functools.cache
    def network(name: str) -> Identified:
        with _within(f"network '{name}'"):
            return identified(name, config.networks.get(name), cache, weights)

    grid = expand(settings, config.devices, known_networks, lambda name: network(name).framework)
    networks = {cell.network: network(cell.network) for cell in grid.cells}
    _check_direction(settings, {name: found.spec for name, found in networks.items()})
    data, entries = datasets_of(settings, config, networks, known_networks, cache)
    for used, found in networks.items():
        with _within(f"network '{used}'"):
            check_network(
                found.spec, data[used], settings, [c for c in grid.cells if c.network == used]
            )
    shapes = {device: profile.shape for device, profile in config.devices.items()}

    @functools.cache
    def varied(name: str, dotted: tuple[tuple[str, str], ...]) -> tuple[Training, NetworkSpec]:
        spec, written = networks[name].spec, _written_values(settings, dotted)
        if own := {axis: json.loads(text) for axis, text in dotted if axis in OF_COMMANDS}:
            with _within(f"network '{name}'"):
                spec = identified(name, config.networks[name].model_copy(update=own), cache).spec
        if written["lora"]:
            spec = replace(spec, lora=with_lora(config.networks[name].lora, written["lora"]))
        return _training(settings, written["optimizer"]), replace(
            spec, args=spec.args | written["args"]
        )

    specs = tuple(
        RunSpec(
            cell,
            shapes[cell.device],
            data[cell.network],
            *varied(cell.network, cell.dotted),
            settings.seed,
        )
        for cell in grid.cells
    )
    for spec in specs:
        check_batch(spec)
    return Study(
        name=name,
        folder=StudyFolder(Path(config.results).expanduser() / name),
        settings=settings,
        specs=specs,
        baseline=grid.baseline,
        devices={cell.device: config.devices[cell.device] for cell in grid.cells},
        datasets=entries,
        sources={name: found.source for name, found in networks.items() if found.source},
        files={name: found.files for name, found in networks.items() if name in config.networks},
        directories={name: found.directory for name, found in networks.items() if found.directory},
    )


def _written_values(
    settings: StudyConfig, dotted: tuple[tuple[str, str], ...]
) -> dict[str, dict[str, Any]]:
    """By kind of dotted axis. A cell holds a list or a mapping only as text."""
    written: dict[str, dict[str, Any]] = {kind: {} for kind in DOTTED}
    for axis, text in (pair for pair in dotted if "." in pair[0]):
        kind, _, key = axis.partition(".")
        values = settings.grid.dotted[axis]
        written[kind][key] = next(v for v in values if json.dumps(as_level(v)) == text)
    return written


def _check_direction(settings: StudyConfig, networks: dict[str, NetworkSpec]) -> None:
    for network in networks.values() if settings.target and not settings.target.direction else ():
        if not direction_of(network.metric):
            raise UserError(
                f"target: is more of '{network.metric}' better? Add `direction: above` or `below`."
            )


def _training(settings: StudyConfig, varied: dict[str, Any]) -> Training:
    given = settings.optimizer.model_copy(update=varied)
    if given.schedule != "constant" and settings.seconds:
        raise UserError("optimizer.schedule: it needs the run's length. Set steps or epochs.")
    if given.name == "model" and (others := sorted(varied.keys() - {"name"})):
        raise UserError(f"grid: the model's own optimizer keeps its {others[0]}. Remove that axis.")
    decay = _ADAMW_DECAY * (given.name == "adamw")
    optimizer = Optimizer(
        name=given.name,
        learning_rate=given.learning_rate or _DEFAULT_RATES[given.name],
        # Left over when a later config layer swaps SGD for another optimizer.
        momentum=given.momentum if given.name == "sgd" else 0.0,
        reference_batch=given.reference_batch,
        drop_after=tuple(sorted(given.drop_after)),
        drop_factor=given.drop_factor,
        weight_decay=decay if given.weight_decay is None else given.weight_decay,
        clip_norm=given.clip_norm,
        warmup_steps=given.warmup_steps,
        schedule=given.schedule,
        implementation=given.implementation,
    )
    length = settings.epochs, settings.steps, settings.seconds
    return Training(optimizer, *length, settings.warmup_steps, settings.device_data_mb)


def datasets_of(
    settings: StudyConfig,
    config: Config,
    networks: Mapping[str, Identified],
    known_networks: list[str],
    cache: Path,
) -> tuple[dict[str, DataSpec], dict[str, Dataset | None]]:
    """Each network's data, and by the data's name its entry."""
    if isinstance(settings.dataset, str):
        chosen = dict.fromkeys(networks, settings.dataset)
    else:
        written = settings.dataset.items()
        chosen = {known_name(n, known_networks, "dataset", "network"): d for n, d in written}
    data, entries, described = {}, {}, {}
    for network, found in networks.items():
        builtin = found.spec.builtin or (network not in config.networks and network)
        if found.spec.command or builtin == ALL_REDUCE:
            data[network] = NO_DATA
            continue
        if network not in chosen:
            raise UserError(f"dataset: there is none for network '{network}'. Add one.")
        known = [*config.datasets, *datasets.BUILTIN]
        name = known_name(chosen[network], known, "dataset", "dataset")
        entry, own = config.datasets.get(name), config.networks.get(network)
        if entry and entry.is_text and not entry.tokenizer and own and own.transformers:
            name = f"{name} ({own.transformers})"
            entry = entry.model_copy(update={"tokenizer": own.transformers})
        if entry and entry.is_text and (keys := _keys_for(found.spec, entry)):
            is_shared = len({each.spec.task for each in networks.values()}) > 1
            name = f"{name} for {found.spec.task}" if is_shared else name
            entry = entry.model_copy(update=keys)
        if name not in described:
            entries[name], described[name] = entry, datasets.describe(name, entry, cache)
        data[network] = described[name]
    return data, entries


def _keys_for(network: NetworkSpec, entry: Dataset) -> dict[str, Any]:
    """The task decides how the samples of a text become inputs and labels."""
    if entry.packing and (network.library, network.task) != ("transformers", "causal-lm"):
        raise UserError("dataset: packing needs a `transformers` network with `task: causal-lm`.")
    if network.task == "seq2seq":
        if entry.target:
            raise UserError("dataset: seq2seq learns the `completion` column. Remove `target`.")
        return {"target_length": entry.target_length or entry.sequence_length or SEQUENCE_LENGTH}
    keys: dict[str, Any] = {"target_length": None} if entry.target_length else {}
    return keys if network.task == "causal-lm" or entry.target else keys | {"loss_on": "all"}


def check_network(
    network: NetworkSpec, data: DataSpec, settings: StudyConfig, cells: list[Cell]
) -> None:
    axes = [axis.removeprefix("args.") for axis in settings.grid.dotted if axis.startswith("args.")]
    if data == NO_DATA and settings.epochs:
        raise UserError("it has no dataset, and so no epochs. Give the study steps or seconds.")
    if network.command:
        own = (axis for axis in settings.grid.dotted if axis.startswith("optimizer."))
        if first := next(own, None):
            raise UserError(f"a command has its own optimizer. Use an `args.` axis for {first}.")
        varied = [axis for axis in AXES[2:] if len({cell.value(axis) for cell in cells}) > 1]
        check_placeholders(network.command, [*network.args, *axes], varied)
    is_told = placeholders(network.command) & {"batch", "replica_batch"} - {*network.args, *axes}
    if cells[0].batch == COUNTED and (is_told or not network.command):
        raise UserError(
            "grid.batch: it has no values. Add one, which only a command can do without."
        )
    if not network.command and (
        axis := next((a for a in OF_COMMANDS if a in settings.grid.dotted), None)
    ):
        raise UserError(
            f"only a command has a {axis}. Remove that axis, or give it a study of its own."
        )
    adapted = [axis for axis in settings.grid.dotted if axis.startswith("lora.")]
    if adapted and network.library != "transformers":
        raise UserError(f"{adapted[0]} needs a `transformers` network. Remove that axis.")
    if network.saved and axes:
        raise UserError(f"a saved model takes no arguments. Remove args.{axes[0]} from the grid.")
    if network.task != "classification" and len(data.input_shape) != 1:
        raise UserError(f"{network.task} needs text or token ids, and '{data.name}' has neither.")
    if network.task == "seq2seq" and data.layout != "pairs":
        raise UserError(f"seq2seq needs prompts and completions, and '{data.name}' has none.")
    if network.task == "classification" and data.tokens and not data.classes and not network.loss:
        raise UserError(
            f"dataset '{data.name}' has no classes. Give the network `task: causal-lm` or "
            "`masked-lm`, or the dataset a `target` column."
        )


def check_batch(spec: RunSpec) -> None:
    cell, data, replicas = spec.cell, spec.data, spec.shape.total_replicas or 1
    if (batch := cell.batch) in (LARGEST, COUNTED) or spec.workload == "all-reduce":
        return
    if data != NO_DATA and batch > data.train_samples:
        raise UserError(
            f"grid.batch: {batch} exceeds the {data.train_samples} training samples of "
            f"'{data.name}'. Use a smaller batch or a larger dataset."
        )
    if batch % replicas:
        raise UserError(
            f"grid.batch: {batch} does not divide by the {replicas} replicas of device "
            f"'{cell.device}'. Use a multiple of {replicas}, or exclude that cell."
        )
    if batch % (replicas * cell.accumulate):
        raise UserError(
            f"grid.accumulate: a replica's {batch // replicas} samples on device '{cell.device}' "
            f"do not divide into {cell.accumulate} micro-batches. Change one, or exclude the cell."
        )
