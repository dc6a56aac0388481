"""Giving each network its data, and refusing what cannot fit together."""

from collections.abc import Mapping
from pathlib import Path

from trainmark.data import datasets
from trainmark.sections import Dataset
from trainmark.spec.cell import AXES, LARGEST, Cell
from trainmark.spec.errors import UserError
from trainmark.spec.run import ALL_REDUCE, NO_DATA, DataSpec, NetworkSpec, RunSpec
from trainmark.study.commands import check_placeholders
from trainmark.study.config import Config, StudyConfig
from trainmark.study.grid import known_name
from trainmark.study.networks import Identified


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
        if name not in described:
            entries[name], described[name] = entry, datasets.describe(name, entry, cache)
        data[network] = described[name]
    return data, entries


def check_network(
    network: NetworkSpec, data: DataSpec, settings: StudyConfig, cells: list[Cell]
) -> None:
    axes = [axis.removeprefix("args.") for axis in settings.grid.dotted if axis.startswith("args.")]
    if data == NO_DATA and settings.epochs:
        raise UserError("it has no dataset, and so no epochs. Give the study steps or seconds.")
    if network.command:
        own = (axis for axis in settings.grid.dotted if axis.startswith("optimizer."))
        if axis := next(own, None):
            raise UserError(f"a command has its own optimizer. Use an `args.` axis for {axis}.")
        varied = [axis for axis in AXES[2:] if len({cell.value(axis) for cell in cells}) > 1]
        check_placeholders(network.command, [*network.args, *axes], varied)
    if network.saved and axes:
        raise UserError(f"a saved model takes no arguments. Remove args.{axes[0]} from the grid.")
    if network.task != "classification" and len(data.input_shape) != 1:
        raise UserError(f"{network.task} needs text or token ids, and '{data.name}' has neither.")
    if network.task == "classification" and data.tokens and not data.classes and not network.loss:
        raise UserError(
            f"dataset '{data.name}' has no classes. Give the network `task: causal-lm` or "
            "`masked-lm`, or the dataset a `target` column."
        )


def check_batch(spec: RunSpec) -> None:
    cell, data, replicas = spec.cell, spec.data, spec.shape.total_replicas or 1
    if (batch := cell.batch) == LARGEST or spec.workload == "all-reduce":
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
