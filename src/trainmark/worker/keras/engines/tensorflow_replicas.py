"""What a strategy's replicas each keep for themselves, and whether the rest is the same on all."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.task import Task

_SEED_STRIDE = 1_000_003


class Replicas:
    def __init__(self, strategy: Any, first: int) -> None:
        """`first` is the number, among all nodes' replicas, of this node's first."""
        self._strategy, self._first = strategy, first
        self._count = strategy.num_replicas_in_sync
        self._gather_statistics: Callable[[], np.ndarray] | None = None
        self._share = self._on_each(tf.identity)

    def largest(self, values: list[float]) -> list[float]:
        return list(self._share(tf.constant(np.array(values, np.float64))).max(axis=0).tolist())

    def statistics(self, task: Task) -> np.ndarray:
        """Batch norm's moving ones, a row a replica; empty if there is nothing to tell apart."""
        if self._count == 1 or not _statistics(task):
            return np.zeros((1, 0), np.float32)
        if self._gather_statistics is None:
            self._gather_statistics = self._on_each(lambda: tf.concat(_statistics(task), 0))
        return self._gather_statistics()

    def assign_statistics(self, task: Task, rows: np.ndarray) -> None:
        start = 0
        for variable in _statistics(task) if rows.size else []:
            end = start + variable.shape[0]
            for replica, copy in self._copies(variable):
                copy.assign(rows[replica, start:end])
            start = end

    def separate_seeds(self, task: Task) -> None:
        """Keras mirrors its seeds like any variable, which gives every replica the same masks."""
        for seeds in task.seed_generators:
            for replica, copy in self._copies(seeds.state.value):
                copy.assign_add([replica * _SEED_STRIDE, 0])

    def agree(self, task: Task) -> bool | None:
        if self._count == 1:
            return None
        variables = task.model.trainable_variables
        sums = self._on_each(lambda: tf.stack([tf.norm(v.value, 1) for v in variables]))()
        return bool(np.allclose(sums, sums[0], rtol=1e-5, atol=0))

    def masks(self, task: Task) -> str:
        used = [seeds for seeds in task.seed_generators if seeds.state.numpy()[1]]
        if self._count == 1 or not used:
            return "none"
        draws = self._on_each(
            lambda: tf.stack([keras.random.uniform((4,), seed=seeds) for seeds in used])
        )()
        distinct = (len(np.unique(draws[:, n], axis=0)) for n in range(len(used)))
        return "different" if min(distinct) == self._count else "same"

    def _copies(self, variable: Any) -> list[tuple[int, Any]]:
        return list(enumerate(self._strategy.experimental_local_results(variable), self._first))

    def _on_each(self, look: Callable[..., Any]) -> Callable[..., np.ndarray]:
        @tf.function(autograph=False)
        def gathered(*args: Any) -> Any:
            rows = self._strategy.run(lambda *values: look(*values)[None], args)
            return self._strategy.gather(rows, axis=0)

        return lambda *args: gathered(*args).numpy()


def _statistics(task: Task) -> list[Any]:
    norms = (x for x in every_layer(task.model) if isinstance(x, keras.layers.BatchNormalization))
    return [variable.value for x in norms for variable in (x.moving_mean, x.moving_variance)]
