"""Where released names have moved. Each still imports from its old module."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A package takes with it those of its modules that are not listed before it.
MODULES = {
    "analysis.compare": "report.compare",
    "analysis.compare_view": "report.compare_view",
    "analysis.figures": "report.figures",
    "analysis.importers": "importers",
    "analysis.outputs": "report.outputs",
    "analysis.replica_rng": "report.replica_rng",
    "analysis.report": "report.page",
    "analysis.rounding": "stats.rounding",
    "analysis.statistics": "stats.intervals",
    "analysis.tables": "report.tables",
    "cpus": "machine.cpus",
    "errors": "spec.errors",
    "files": "spec.files",
    "launch.cgroup": "machine.cgroup",
    "launch.check": "workflow.check",
    "launch.gpus": "machine.gpus",
    "launch.hardware": "machine.hardware",
    "launch.images": "launch.containers.images",
    "launch.images_apptainer": "launch.containers.build_apptainer",
    "launch.images_auto": "launch.containers.choice",
    "launch.images_build": "launch.containers.build",
    "launch.images_commands": "launch.containers.steps",
    "launch.images_context": "launch.containers.build_context",
    "launch.images_oci": "launch.containers.build_oci",
    "launch.invocation": "workflow.invocation",
    "launch.locks": "machine.locks",
    "launch.ownership": "workflow.ownership",
    "launch.plan_view": "cli.plan_view",
    "launch.ranks": "launch.slurm.ranks",
    "launch.script": "workflow.script",
    "launch.slurm_executor": "workflow.slurm_executor",
    "launch.slurm_jobs": "workflow.slurm_jobs",
    "launch.slurm_request": "launch.slurm.request",
    "launch.software": "machine.software",
    "launch.stored": "records.released",
    "paths": "spec.paths",
    "starter": "workflow.starter",
    "study.cell": "spec.cell",
    "study.job": "spec.job",
    "study.rehearsal": "plan.rehearsal",
    "study.resolve": "plan.resolve",
    "study.spec": "spec.run",
    "study.support": "spec.support",
    "study.world": "spec.world",
    "worker.audit": "worker.keras.audit",
    "worker.cluster": "spec.world",
    "worker.engines.block_lstm": "worker.keras.block_lstm",
    "worker.engines.torch_module": "worker.keras.torch_module",
    "worker.engines": "worker.keras.engines",
    "worker.evidence": "worker.observe.evidence",
    "worker.flops": "worker.keras.flops",
    "worker.gpus": "machine.gpu_sensors",
    "worker.host_memory": "machine.memory",
    "worker.initial_weights": "worker.keras.initial_weights",
    "worker.machine": "worker.observe.provenance",
    "worker.models": "worker.keras.models",
    "worker.objective": "worker.keras.objective",
    "worker.optimizers": "worker.keras.optimizers",
    "worker.profile": "worker.observe.profile",
    "worker.replica_rng": "worker.keras.replica_rng",
    "worker.rnn_kernels": "worker.keras.rnn_kernels",
    "worker.sensors": "worker.observe.sensors",
    "worker.steppers": "worker.keras.steppers",
    "worker.task": "worker.keras.task",
}
# By today's name of a module, those that now hold some of its names.
NAMES = {
    "importers": {"cli.importing": "import_files", "importers.store": "Shelved"},
    "launch.plan": {"plan.planner": "PendingRun"},
    "launch.runtimes.task": {"machine.programs": "signal_group"},
    "launch.slurm": {
        "machine.slurm": "Allocation allocation ask final_state granted_cpus live_jobs "
        "memory_request_mb outside_allocation partitions seconds"
    },
    "data.images": {"data.image_splits": "Labelled"},
    "records.released": {"plan.planner": "why_again"},
    "worker.keras.steppers": {"worker.loop": "in_windows"},
    "worker.loop": {
        "worker.keras.released": "Loop",
        "worker.windows": "SHORTEST_WINDOW_S LONGEST_WINDOW_S WINDOWS_A_RUN",
    },
    "worker.measure": {
        "worker.keras.released": "measure",
        "worker.feed": "DATA_SHARE_OF_MEMORY",
    },
}
_PREFIX = "trainmark."


class Finder:
    """It must come before Python's own, which would load a moved package's modules twice."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        short = name.removeprefix(_PREFIX)
        for old, new in MODULES.items():
            if f"{short}.".startswith(f"{old}."):
                return ModuleSpec(name, _Alias(_PREFIX + new + short.removeprefix(old)))
        if short in NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithMovedNames(name, spec.origin)
            return spec
        return None


class _Alias(Loader):
    def __init__(self, new: str) -> None:
        self.new = new

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.new)


class _WithMovedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def moved(name: str) -> Any:
            for holder, names in NAMES[self.name.removeprefix(_PREFIX)].items():
                if name in names.split():
                    return getattr(import_module(_PREFIX + holder), name)
            raise AttributeError(f"module '{self.name}' has no attribute '{name}'")

        super().exec_module(module)
        vars(module)["__getattr__"] = moved
