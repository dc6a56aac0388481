"""Do two replicas draw the same random numbers? The answer has changed between releases."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainmark.machine.programs import ask
from trainmark.spec.cell import Cell
from trainmark.spec.files import write_atomically
from trainmark.spec.run import Shape
from trainmark.worker import process
from trainmark.worker.observe.provenance import software_versions

_DRAWS_ONLY = "--draws"


def draw_all() -> dict[str, Any]:
    """For each way of making a generator: two draws on each replica, or why it was refused."""
    shape = Shape("cpu", replicas=2)
    process.start_framework(Cell("none", "cpu", batch=2), shape, threads=1)
    import keras
    import tensorflow as tf

    from trainmark.worker.keras.engines.tensorflow_devices import claim_devices, make_strategy

    claim_devices(shape)
    strategy = make_strategy(shape, mirrored=True, tpu_address=None)
    seeded = partial(tf.random.Generator.from_seed, 1)
    unseeded = tf.random.Generator.from_non_deterministic_state

    def twice(generator: Any) -> Any:
        return tf.stack([generator.normal((8,)), generator.normal((8,))])

    def in_scope(make: Callable[[], Any]) -> Any:
        with strategy.scope():
            return make()

    def split() -> Any:
        parts = seeded().split(2)
        own = strategy.experimental_distribute_values_from_function(
            lambda replica: parts[replica.replica_id_in_sync_group]
        )
        return strategy.run(twice, (own,))

    def dropout() -> Any:
        layer = in_scope(lambda: keras.layers.Dropout(0.5, seed=1))
        return strategy.run(lambda: tf.stack([layer(tf.ones(64), training=True) for _ in "12"]))

    cases: dict[str, Callable[[], Any]] = {
        "made outside the scope": lambda: strategy.run(twice, (seeded(),)),
        "made in the scope, seeded": lambda: strategy.run(twice, (in_scope(seeded),)),
        "made in the scope, unseeded": lambda: strategy.run(twice, (in_scope(unseeded),)),
        "made in the replica function, seeded": lambda: strategy.run(lambda: twice(seeded())),
        "made in the replica function, unseeded": lambda: strategy.run(lambda: twice(unseeded())),
        "made in the scope, passed to a tf.function": lambda: tf.function(
            lambda generator: strategy.run(twice, (generator,)), autograph=False
        )(in_scope(seeded)),
        "split, one a replica": split,
        "Keras Dropout": dropout,
    }
    draws: dict[str, Any] = {}
    for name, case in cases.items():
        try:
            draws[name] = [d.numpy().tolist() for d in strategy.experimental_local_results(case())]
        except (ValueError, RuntimeError, TypeError, tf.errors.OpError) as error:
            draws[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return draws


def _case(name: str, draws: Any, again: Any) -> dict[str, Any]:
    if isinstance(draws, str):
        return {"generator": name, "replicas": "refused", "reproduced": None, "detail": draws}
    stuck = any(first == second for first, second in draws)
    return {
        "generator": name,
        "replicas": "same" if draws[0] == draws[1] else "different",
        "reproduced": draws == again,
        "detail": "The second draw repeats the first." if stuck else "",
    }


def main() -> None:
    if sys.argv[1] == _DRAWS_ONLY:
        print(json.dumps(draw_all()))
        return process.leave(0)
    second = [sys.executable, "-m", "trainmark.worker.keras.replica_rng", _DRAWS_ONLY]
    if not (reply := ask(second, seconds=1800)).ok:
        sys.exit(reply.errors)
    again = json.loads(reply.output.splitlines()[-1])
    cases = [_case(name, draws, again[name]) for name, draws in draw_all().items()]
    observed = {"software": software_versions(), "cases": cases}
    write_atomically(Path(sys.argv[1]), json.dumps(observed, indent=2) + "\n")
    return process.leave(0)


if __name__ == "__main__":
    main()
