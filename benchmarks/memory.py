"""Peak memory of an epoch on data the size of CIFAR-10, against the plain Keras script."""

from benchmarks.harness import BASELINES, Bench, python, ratio, show, worker

LIKE_CIFAR = {
    "shape": [32, 32, 3],
    "dtype": "uint8",
    "train_samples": 50_000,
    "test_samples": 10_000,
}


def run(bench: Bench) -> None:
    grid = {"network": "mlp", "device": "cpu", "batch": 128}
    study = bench.configure(
        {"dataset": "like-cifar", "grid": grid, "steps": 390},
        datasets={"like-cifar": {"synthetic": LIKE_CIFAR}},
    )
    [job] = bench.jobs(study)
    peak = bench.interleaved(
        {
            "worker": lambda: worker(job)[1].peak_mb,
            "plain": lambda: python(BASELINES / "plain_fit.py", "mlp", job.data_dir, 128).peak_mb,
        }
    )
    show("worker, MB", peak["worker"])
    show("worker / plain fit", ratio(peak["worker"], peak["plain"]), at_most=0.5)
