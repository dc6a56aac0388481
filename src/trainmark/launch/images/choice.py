"""Which runtime to use: the one that the config names, or else the first that really works."""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from trainmark.launch.images import build_apptainer
from trainmark.launch.images.build import BUILDERS
from trainmark.launch.images.plan import ImagePlan, Stack, plan_image
from trainmark.launch.runtimes.container import engine_program
from trainmark.spec.errors import UserError
from trainmark.study.config import Config, Device

Need = tuple[Device, Stack]
# A firewall that drops packets would hold an engine for half a minute.
FETCH_SECONDS = 8.0


@dataclass(frozen=True)
class Choice:
    runtime: str
    why: str  # one line that starts with the runtime's name


def choose_runtime(config: Config, needs: Iterable[Need], *, cluster: bool = False) -> Choice:
    """`needs` are the profiles and frameworks that will run; `cluster` is true under SLURM.

    A runtime asked for by name raises UserError if it does not work, and never falls back.
    """
    least: Need = (Device(kind="cpu"), "tensorflow")
    if config.runtime == "auto":
        return _first_that_works(config, list(needs) or [least], cluster)
    if config.runtime != "host":
        _require(config.runtime, cluster)
    return Choice(config.runtime, f"{config.runtime}, as asked.")


def _require(engine: str, cluster: bool) -> None:
    engine_program(engine)
    if problem := _cluster_problem(engine, cluster) or BUILDERS[engine].start_problem(engine):
        raise UserError(
            f"runtime: {engine} does not work here: {problem}. "
            "Repair it, or set another runtime, such as auto."
        )


def _first_that_works(config: Config, needs: list[Need], cluster: bool) -> Choice:
    installed = [engine for engine in BUILDERS if shutil.which(engine)]
    if "apptainer" in installed and "singularity" in installed:
        installed.remove("singularity")  # Apptainer installs itself under both names
    wants_gpu = any(device.kind == "gpu" for device, _ in needs)
    problems: dict[str, str] = {}
    lacking: dict[str, list[ImagePlan]] = {}
    # An engine that has all it needs wins before any registry is asked.
    for engine in installed:
        plans = {plan_image(engine, device, framework, config) for device, framework in needs}
        if problem := _local_problem(engine, plans, wants_gpu, cluster):
            problems[engine] = problem
            continue
        by_source = {plan.source: plan for plan in plans if not BUILDERS[engine].is_at_hand(plan)}
        if not by_source:
            return Choice(
                engine, f"{engine}, the first engine that works and needs to pull nothing."
            )
        lacking[engine] = list(by_source.values())
    with ThreadPoolExecutor() as pool:
        for engine, problem in zip(
            lacking, pool.map(_fetch_problem, lacking.values()), strict=True
        ):
            if not problem:
                return Choice(engine, f"{engine}, the first engine that works and can pull images.")
            problems[engine] = problem
    reasons = "; ".join(f"{engine}: {problems[engine]}" for engine in installed)
    found = f"works ({reasons})" if installed else "is installed"
    return Choice("host", f"host, since no container engine {found}.")


def _local_problem(engine: str, plans: set[ImagePlan], gpu: bool, cluster: bool) -> str | None:
    builder = BUILDERS[engine]
    return (
        _cluster_problem(engine, cluster)
        or builder.start_problem(engine)
        or (builder.gpu_problem(engine) if gpu else None)
        or next(filter(None, map(builder.plan_problem, plans)), None)
    )


def _cluster_problem(engine: str, cluster: bool) -> str | None:
    if cluster and BUILDERS[engine] is not build_apptainer:
        return "its images stay on the submitting host, where compute nodes cannot read them"
    return None


def _fetch_problem(plans: list[ImagePlan]) -> str | None:
    for plan in plans:
        if problem := BUILDERS[plan.runtime].fetch_problem(plan, FETCH_SECONDS):
            # Go nests its errors, and the last part is the cause.
            return f"it cannot fetch {plan.source}: {problem.rpartition(': ')[2]}"
    return None
