"""The paths of gpu_check.py that compare several runs. On a CPU, times are shown and not judged."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.gpu_check_paths import Record, Trial, problems, step_seconds
from benchmarks.gpu_check_workers import Bench
from trainmark.plan.largest_batch import sized
from trainmark.records import record as records
from trainmark.spec.run import DataSpec, RunSpec


class Ended(Exception):
    """A run was not ok, so there is nothing to compare."""


@dataclass
class Series:
    bench: Bench
    trial: Trial
    spec: RunSpec
    figures: list[str] = field(default_factory=list)
    found: list[str] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.spec.shape.kind == "gpu"

    def train(self, spec: RunSpec) -> Record:
        return self.checked(spec, self.bench.train(self.trial, spec))

    def checked(self, spec: RunSpec, record: Record) -> Record:
        trial = replace(self.trial, streamed=spec.training.device_data_mb == 0)
        self.found += problems(trial, spec, record)
        if record["status"] != "ok":
            raise Ended(record)
        return record

    def compare(
        self, what: str, top: float | None, bottom: float | None, least: float, most: float
    ) -> None:
        ratio = top / bottom if top and bottom else None
        self.figures.append(f"{what}: {f'{ratio:.3f}' if ratio else 'unknown'}.")
        if self.on_gpu and not (ratio and least <= ratio <= most):
            self.found.append(f"{what} should be from {least:g} to {most:g}")


def in_turns(series: Series) -> None:
    """A heavy run and a light one, which differ in power, so that a mix-up would show."""
    heavy = _with(series.spec, batch=series.spec.cell.batch * (8 if series.on_gpu else 1))
    specs = [
        replace(spec, training=replace(spec.training, seconds=5.0 if series.on_gpu else 0.5))
        for spec in (heavy, _with(series.spec, network="mlp"))
    ]
    apart = [series.train(spec) for spec in specs]
    specs = [_with(spec, device=f"{spec.cell.device}-turns") for spec in specs]
    together = series.bench.train_in_turns(series.trial, specs)
    for spec, alone, record in zip(specs, apart, together, strict=True):
        series.checked(spec, record)
        name = f"{spec.cell.network} in turns over alone"
        series.compare(f"Step time of {name}", *map(step_seconds, (record, alone)), 0.97, 1.03)
        if alone["cost"]["energy_j"]:  # cards before Volta have no counter
            series.compare(f"Energy of {name}", *map(_step_joules, (record, alone)), 0.85, 1.15)


def _step_joules(record: Record) -> float:
    return float((record["cost"]["energy_j"] or 0) / sum(record["history"]["steps"]))


def streamed(series: Series) -> None:
    """What streaming adds to a step must show as waiting for input."""
    spec = _with(series.spec, batch=series.spec.cell.batch * (8 if series.on_gpu else 1))
    resident = series.train(replace(spec, training=replace(spec.training, device_data_mb=None)))
    record = series.train(spec)
    busy_s = step_seconds(record) * (1 - record["evidence"]["input_wait_share"])
    series.compare(
        "Streamed, less its waits, over resident", busy_s, step_seconds(resident), 0, 1.05
    )


def compiled_twice(series: Series) -> None:
    first, second = (series.train(replace(series.spec, repeat=n))["timing"] for n in (0, 1))
    series.compare("Second compilation over first", second["compile_s"], first["compile_s"], 0.5, 2)


def graphed(series: Series) -> None:
    plain, record = map(series.train, (_with(series.spec, compile_mode="default"), series.spec))
    if record["evidence"]["cuda_graphs"] != series.on_gpu:
        series.found.append(f"evidence: cuda_graphs is {record['evidence']['cuda_graphs']}")
    memory = (each["cost"]["device_memory_mb"] for each in (record, plain))
    series.compare("Memory with CUDA graphs over without", next(memory), next(memory), 0.95, 3)


def busy(series: Series) -> None:
    """The fleet's memory-bound work. At a batch of 8 its step is the host's time alone."""
    spec = replace(series.spec, data=DataSpec("points", "points", (4,), 2, 262144, 0))
    full, empty = (series.train(_with(spec, batch=n)) for n in (16384 if series.on_gpu else 512, 8))
    series.compare("A step over the host's time", *map(step_seconds, (full, empty)), 3, 1000)


def largest_batch(series: Series) -> None:
    """`batch: max` under `memory_mb`. Two further runs at the batch that it finds must fit."""
    side, samples = (8, 8192) if series.on_gpu else (2, 4096)
    data = DataSpec("small", f"small-{side}", (side, side, 3), 10, samples, 64)
    spec = replace(series.spec, data=data, shape=replace(series.spec.shape, memory_mb=1500))
    tried: dict[str, records.Record] = {}

    def settled(wanted: RunSpec) -> list[records.Record]:
        return [tried[wanted.key]] if wanted.key in tried else []

    while (chosen := sized(spec, settled)).probe:
        record = series.bench.train(series.trial, chosen)
        if record["status"] not in ("ok", "oom"):
            series.checked(chosen, record)
        cost = records.Cost(**record["cost"])
        tried[chosen.key] = records.Record(status=record["status"], spec=chosen, cost=cost)
    series.figures.append(f"{len(tried)} probes found the batch {chosen.cell.batch}.")
    if all(probe.status == "ok" for probe in tried.values()):
        series.found.append("no probe ran out of memory")
    for repeat in (0, 1):
        series.train(replace(chosen, repeat=repeat))


def _with(spec: RunSpec, **axes: object) -> RunSpec:
    return replace(spec, cell=replace(spec.cell, **axes))  # type: ignore[arg-type]


SERIES: dict[str, Callable[[Series], None]] = {
    each.__name__: each
    for each in (in_turns, streamed, compiled_twice, graphed, busy, largest_batch)
}


def try_path(bench: Bench, trial: Trial, spec: RunSpec) -> tuple[str, str, list[str]]:
    """Its status, a remark, and what is wrong with it."""
    if not trial.series:
        record = bench.train(trial, spec)
        return record["status"], record["reason"], list(problems(trial, spec, record))
    series = Series(bench, trial, spec)
    try:
        SERIES[trial.series](series)
    except Ended as ended:
        [record] = ended.args
        return record["status"], record["reason"], series.found
    return "ok", " ".join(series.figures), series.found
