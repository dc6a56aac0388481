"""A real training in NumPy alone, for the tests of all that lies around a workload.

It obeys the file of orders that support.workflows gives its unreliable network.
"""

import os
import time
from pathlib import Path

import numpy as np

from trainmark.worker.feed import Split
from trainmark.worker.workload import Workload


def start(job, threads):
    return SoftmaxRegression(job)


class SoftmaxRegression(Workload):
    has_metric = True

    def __init__(self, job):
        self.job, self.rate = job, 0.0

    def order(self):
        orders = self.job.spec.network.args.get("orders")
        return orders and Path(orders).read_text()

    def load(self):
        if self.order() == "crash":
            os.abort()
        if self.order() == "hang":
            time.sleep(3600)
        data = self.job.spec.data
        sizes = {"train": data.train_samples, "test": data.test_samples}
        splits = [Split.open(Path(self.job.data_dir), *each) for each in sizes.items()]
        self.training, self.test = [
            (np.float32(each.x.reshape(len(each.x), -1)) / 255, np.array(each.y)) for each in splits
        ]
        self.weights = np.zeros((self.training[0].shape[1], data.classes), np.float32)

    def forward(self, split, rows):
        x, y = (array[rows] for array in split)
        logits = x @ self.weights
        odds = np.exp(logits - logits.max(1, keepdims=True))
        chances, own = odds / odds.sum(1, keepdims=True), (np.arange(len(y)), y)
        scores = np.array([-np.log(chances[own]).sum(), (logits.argmax(1) == y).sum()], float)
        chances[own] -= 1
        return scores, x.T @ chances / len(y)

    def step(self, rows):
        if self.order() == "dawdle":
            time.sleep(0.1)
        scores, gradient = self.forward(self.training, rows)
        self.weights -= self.rate * gradient
        return scores / len(rows)

    def train(self, windows, on_window, clock):
        for window in windows:
            started = clock()
            if not on_window(np.array([self.step(rows) for rows in window]), clock() - started):
                return

    def evaluate(self, windows):
        return (self.forward(self.test, rows[rows >= 0])[0] for each in windows for rows in each)

    def set_learning_rate(self, rate):
        self.rate = rate

    def snapshot(self):
        return [self.weights.copy()]

    def restore(self, state):
        self.weights = state[0].copy()
