"""Made-up studies in the shapes of the built-in ones, for tests of figures and reports."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from support.records import (
    make_entry,
    make_history,
    make_noisy_runs,
    make_study,
    make_untimed,
)

from trainmark.paths import StudyFolder
from trainmark.records.record import Curve, History, Record


def grid_with_gaps(root: Path, **manifest: Any) -> StudyFolder:
    """26 cells: two networks, three devices and five batch sizes, with every kind of gap."""
    records: list[Record] = []
    speeds = {"gpu": 1.0, "multigpu": 1.7, "tpu": 3.0}
    gaps = {
        ("wrn-28-10", "gpu", 512): "oom",
        ("cnn10", "multigpu", 512): "failed",
        ("cnn10", "tpu", 2048): "invalid",
    }
    for network, device, batch in product(
        ("cnn10", "wrn-28-10"), speeds, (128, 256, 512, 1024, 2048)
    ):
        axes = {"network": network, "device": device, "batch": batch, "jit": device == "tpu"}
        if network == "wrn-28-10" and batch > (1024 if device == "tpu" else 512):
            continue
        if status := gaps.get((network, device, batch)):
            records.append(make_untimed(status, **axes))
            continue
        step_ms = 9 * speeds[device] + batch * (0.2 if network == "cnn10" else 2) / speeds[device]
        for run in make_noisy_runs(step_ms, **axes):
            best = 0.94 - batch / 20_000 + run.spec.repeat / 200
            epoch_s = run.history.epoch_s[0]
            history = make_history(30, run.spec.steps_per_epoch, epoch_s, best)
            records.append(replace(run, history=history))
    pending = make_entry(network="wrn-28-10", device="tpu", batch=2048, jit=True)
    settings = {"baseline": {"device": "gpu"}, "target_accuracy": 0.85, "repeats": 3}
    return make_study(root, records, [pending], **settings | manifest)


def kernel_grid(root: Path, **manifest: Any) -> StudyFolder:
    """One batch size, counted in steps, with no test split and no GPU."""
    records, unrun = [], []
    sizes = {"lstm-small": 30, "lstm-medium": 400, "lstm-large": 1500}
    for network, kernel in product(sizes, ("cudnn", "generic", "block")):
        axes = {"network": network, "rnn_kernel": kernel, "batch": 64}
        unrun.append(make_entry("skipped", "No GPU here.", device="gpu", **axes))
        if kernel == "cudnn":
            unrun.append(make_entry("unsupported", "cuDNN runs only on NVIDIA GPUs.", **axes))
            continue
        for run in make_noisy_runs(sizes[network] * (1.9 if kernel == "block" else 1), **axes):
            records.append(
                replace(
                    run,
                    evidence=replace(run.evidence, rnn_kernel=kernel),
                    history=History([20], [1.0], [None], [0.5], [None], [None], [None]),
                    curve=Curve([5, 10, 15, 20], [0.9, 0.6, 0.3, 0.2 + run.spec.repeat / 50]),
                )
            )
    return make_study(root, records, unrun, **{"baseline": {"rnn_kernel": "generic"}} | manifest)


def small_grid(root: Path, **manifest: Any) -> StudyFolder:
    """One network, with two CPU profiles that ran and a GPU that was skipped."""
    records = [
        record
        for device, batch in product(("cpu", "cpu-x2"), (32, 256))
        for record in make_noisy_runs(
            batch / 40 + (1 if device == "cpu" else 2), device=device, batch=batch
        )
    ]
    skipped = [make_entry("skipped", "No GPU here.", device="gpu", batch=b) for b in (32, 256)]
    settings = {"baseline": {"device": "cpu"}, "target_accuracy": 0.7, "repeats": 3}
    return make_study(root, records, skipped, **settings | manifest)
