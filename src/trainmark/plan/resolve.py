"""From a Config to the studies that it asks for, checked before any job starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmark.data import datasets
from trainmark.networks import catalog
from trainmark.plan.rehearsal import rehearsal_of
from trainmark.spec.errors import UserError
from trainmark.spec.metrics import direction_of
from trainmark.spec.paths import StudyFolder
from trainmark.spec.run import NetworkSpec, Optimizer, RunSpec, Training
from trainmark.study.config import Config, StudyConfig
from trainmark.study.grid import expand, known_name
from trainmark.study.sources import identify_with_files
from trainmark.study.study import Study

_DEFAULT_RATES = {"sgd": 0.01, "adam": 0.001, "none": 0.0, "model": 0.0}


def resolve_studies(config: Config) -> list[Study]:
    studies, cache = [], Path(config.cache).expanduser()
    for name in dict.fromkeys(
        known_name(name, config.studies, "run", "study") for name in config.run
    ):
        with _within(f"study '{name}'"):
            study = _resolve(name, config, cache)
            studies.append(rehearsal_of(study, cache) if config.rehearse else study)
    return studies


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}, {error}") from error


def _resolve(name: str, config: Config, cache: Path) -> Study:
    settings = config.studies[name]
    known_networks = list(dict.fromkeys([*config.networks, *catalog.BUILTIN]))
    grid = expand(settings, config.devices, known_networks)
    networks, sources, files = {}, {}, {}
    for network in dict.fromkeys(cell.network for cell in grid.cells):
        networks[network] = NetworkSpec()
        if network in config.networks:
            with _within(f"network '{network}'"):
                networks[network], source, files[network] = identify_with_files(
                    config.networks[network]
                )
            if source:
                sources[network] = source
    _check_direction(settings, networks)
    written = _dataset_names(settings, list(networks), known_networks)
    data = {}
    for dataset in dict.fromkeys(written.values()):
        known = known_name(dataset, [*config.datasets, *datasets.BUILTIN], "dataset", "dataset")
        data[dataset] = datasets.describe(known, config.datasets.get(known), cache)
    training = _training(settings)
    shapes = {device: profile.shape for device, profile in config.devices.items()}
    specs = tuple(
        RunSpec(
            cell,
            shapes[cell.device],
            data[written[cell.network]],
            training,
            networks[cell.network],
            settings.seed,
        )
        for cell in grid.cells
    )
    for spec in specs:
        _check_batch(spec)
    return Study(
        name=name,
        folder=StudyFolder(Path(config.results).expanduser() / name),
        settings=settings,
        specs=specs,
        baseline=grid.baseline,
        devices={cell.device: config.devices[cell.device] for cell in grid.cells},
        datasets={used.name: config.datasets.get(used.name) for used in data.values()},
        sources=sources,
        files=files,
    )


def _dataset_names(settings: StudyConfig, networks: list[str], known: list[str]) -> dict[str, str]:
    if isinstance(settings.dataset, str):
        return dict.fromkeys(networks, settings.dataset)
    chosen = {known_name(n, known, "dataset", "network"): d for n, d in settings.dataset.items()}
    if missing := [network for network in networks if network not in chosen]:
        raise UserError(f"dataset: there is none for network '{missing[0]}'. Add one.")
    return {network: chosen[network] for network in networks}


def _check_direction(settings: StudyConfig, networks: dict[str, NetworkSpec]) -> None:
    for network in networks.values() if settings.target and not settings.target.direction else ():
        if not direction_of(network.metric):
            raise UserError(
                f"target: is more of '{network.metric}' better? Add `direction: above` or `below`."
            )


def _training(settings: StudyConfig) -> Training:
    given = settings.optimizer
    optimizer = Optimizer(
        name=given.name,
        learning_rate=given.learning_rate or _DEFAULT_RATES[given.name],
        # Left over when a later config layer swaps SGD for another optimizer.
        momentum=given.momentum if given.name == "sgd" else 0.0,
        reference_batch=given.reference_batch,
        drop_after=tuple(sorted(given.drop_after)),
        drop_factor=given.drop_factor,
    )
    length = settings.epochs, settings.steps, settings.seconds
    return Training(optimizer, *length, settings.warmup_steps, settings.device_data_mb)


def _check_batch(spec: RunSpec) -> None:
    batch, data, replicas = spec.cell.batch, spec.data, spec.shape.total_replicas or 1
    if batch > data.train_samples:
        raise UserError(
            f"grid.batch: {batch} exceeds the {data.train_samples} training samples of "
            f"'{data.name}'. Use a smaller batch or a larger dataset."
        )
    if batch % replicas:
        raise UserError(
            f"grid.batch: {batch} does not divide by the {replicas} replicas of device "
            f"'{spec.cell.device}'. Use a multiple of {replicas}, or exclude that cell."
        )
