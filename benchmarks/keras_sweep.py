"""Does a Keras model train here as it does under its author's own `fit`?

    python -m benchmarks.keras_sweep tensorflow [--replicas 2] [--loop tuned] [CASE ...]

Each model of keras_models.py takes the same steps from the same weights in both ways. The losses,
the weights and the test scores must agree. Under PyTorch, so must the FLOPs, with its counter.
"""

import argparse
import copy
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.data import datasets
from trainmark.job import Job
from trainmark.sections import Dataset
from trainmark.spec.cell import Cell
from trainmark.spec.run import NetworkSpec, Optimizer, RunSpec, Shape, Training
from trainmark.worker import process

BATCH, STEPS, TEST_SAMPLES = 8, 4, 13  # the last test batch is partly padding
MODELS = Path(__file__).with_name("keras_models.py")


def dataset(kind: str, root: Path) -> Dataset:
    random, count = np.random.RandomState(0), BATCH * STEPS + TEST_SAMPLES
    if kind == "text":
        rows = [f"{'ab'[n % 2] * random.randint(1, 8)} {n},{n % 2}" for n in range(2 * count)]
        (path := root / "text.csv").write_text("\n".join(["text,label", *rows]))
        return Dataset(
            path=str(path), text="text", target="label", tokenizer="bytes", sequence_length=12
        )
    x, y = random.normal(size=(count, 6)).astype("float32"), np.arange(count) % 3
    if kind == "images":
        x = random.randint(0, 256, (count, 32, 32, 3)).astype("uint8")
    elif kind == "tags":
        x = random.randint(1, 20, (count, 6)) * (np.arange(6) < random.randint(1, 7, (count, 1)))
        y = x % 4
    elif kind != "classes":
        y = x[:, 0] + x[:, 1] if kind == "numbers" else (x[:, 0] > 0).astype("int64")
    cut, path = BATCH * STEPS, root / f"{kind}.npz"
    np.savez(path, x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:])
    return Dataset(path=str(path))


def gaps(name: str, cell: Cell, engine: Any, root: Path) -> Iterator[tuple[str, float, float]]:
    """What was compared, how far apart it was, and how far it may be."""
    import keras

    from benchmarks import keras_models
    from trainmark.worker.keras.workload import KerasWorkload

    case = keras_models.CASES[name]
    entry = dataset(case.data, root)
    data = datasets.describe(case.data, entry, root)
    keras.utils.set_random_seed(0)
    theirs = getattr(keras_models, name)(data.input_shape, data.classes)
    network, source, optimizer = NetworkSpec(function=name), MODELS, Optimizer("model", 0.0)
    if name == "saved":
        theirs.save(source := root / "model.keras")
        network = NetworkSpec(saved=True)
    elif name == "pretrained":
        theirs.save_weights(weights := root / "mobilenet.weights.h5")
        args = {"alpha": 0.25, "dropout": 0.0, "weights": str(weights)}
        network = NetworkSpec(application="MobileNet", args=args)
        # Such a deep network on so few samples would make rounding grow at a usual rate.
        optimizer, theirs.optimizer.learning_rate = Optimizer("sgd", 1e-9, 0.9), 1e-9
    spec = RunSpec(cell, engine.shape, data, Training(optimizer, steps=STEPS), network)
    folder = datasets.prepare(case.data, entry, root)
    ours = KerasWorkload(Job(spec, str(folder), str(root / "run"), source=str(source)), engine)
    ours.load()
    x, y, x_test, y_test = (
        np.load(folder / f"{part}_{split}.npy") for split in ("train", "test") for part in "xy"
    )
    x, y = x[: BATCH * STEPS], y[: BATCH * STEPS]
    theirs(case.x(x[:2]))
    theirs.set_weights(ours.task.model.get_weights())

    steps: list[np.ndarray] = []
    order = np.arange(len(x)).reshape(STEPS, BATCH)
    ours.train([order[:1], order[1:]], lambda s, _: steps.append(s) or True, time.perf_counter)
    losses = np.concatenate(steps)[:, 0]
    history = theirs.fit(case.x(x), case.y(y), BATCH, shuffle=False, verbose=0).history
    yield "loss", apart(losses.mean(), history["loss"][0]), 1e-4
    pairs = zip(ours.task.model.get_weights(), theirs.get_weights(), strict=True)
    yield "weights", max(apart(*pair) for pair in pairs), 1e-3

    order = np.concatenate([np.arange(len(x_test)), np.full(-len(x_test) % BATCH, -1)])
    loss, metric = sum(ours.evaluate([order.reshape(-1, BATCH)])) / len(x_test)
    logs = theirs.evaluate(case.x(x_test), case.y(y_test), BATCH, verbose=0, return_dict=True)
    yield "test loss", apart(loss, logs["loss"]), 1e-4
    if case.metric:
        yield "metric", apart(metric, logs[case.metric]), 1e-4
    if cell.framework == "torch" and case.has_flops and name != "pretrained":
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            theirs.train_on_batch(case.x(x[:BATCH]), case.y(y[:BATCH]))
        yield "FLOPs", apart(ours.size().training_flops, counter.get_total_flops() / BATCH), 1e-6


def apart(one: Any, other: Any) -> float:
    one, other = np.float64(one), np.float64(other)
    return float(np.max(np.abs(one - other)) / max(np.max(np.abs(other)), 0.1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["tensorflow", "jax", "torch"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--loop", choices=["tuned", "fit"])
    given = parser.parse_intermixed_args()
    axes = {"framework": given.framework, "jit": given.framework == "jax"}
    shape, wrong = Shape("cpu", given.replicas), 0
    process.start_framework(Cell("own", "cpu", BATCH, **axes), shape, 1)
    from benchmarks.keras_models import CASES
    from trainmark.worker.keras.engines import start_engine

    # One for all, since two of TensorFlow's strategies in a process mix up their collectives.
    engine = start_engine(
        Job(RunSpec(Cell("own", "cpu", BATCH, **axes), shape, None, None), "", ""), 1
    )
    with tempfile.TemporaryDirectory() as root:
        for name in given.cases or CASES:
            for loop in (each for each in CASES[name].loops if given.loop in (None, each)):
                cell = Cell("own", "cpu", BATCH, loop=loop, **axes)
                try:
                    found = list(gaps(name, cell, copy.copy(engine), Path(root)))
                except Exception:
                    traceback.print_exc(limit=-6)
                    found = [("failed", 1.0, 0.0)]
                differs = any(not gap <= most for _, gap, most in found)
                wrong += differs
                shown = ", ".join(f"{what} {gap:.0e}" for what, gap, _ in found)
                print(f"{'DIFFERS' if differs else 'agrees '} {name} ({loop}): {shown}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    process.leave(main())
