import signal
from dataclasses import replace
from pathlib import Path

import pytest
from support.workflows import eventually

from trainmark.job import INTERRUPTED
from trainmark.paths import RunFolder
from trainmark.spec.run import Optimizer

# It has every kind of state: weights, Adam's moments, statistics and seeds on each replica.
NETWORK = """
import keras
from keras.layers import BatchNormalization, Dense, Dropout, Flatten
def build(shape, classes):
    middle = [Dense(16), BatchNormalization(), Dropout(0.3)]
    return keras.Sequential([keras.Input(shape), Flatten(), *middle, Dense(classes)])
"""
# Short windows, and a pause after each so that a signal can arrive in time.
SLOWLY = """
import time
from trainmark.worker.observe import sensors
from trainmark.worker import pacer
pacer.SHORTEST_WINDOW_S = pacer.LONGEST_WINDOW_S = 1e-9
read = sensors.Sensors.read
sensors.Sensors.read = lambda *given: (time.sleep(0.05), read(*given))
"""


def scores(record):
    return replace(record.history, epoch_s=[]), record.curve


@pytest.mark.parametrize(
    "axes",
    [
        {"replicas": 2},
        pytest.param({"framework": "jax", "jit": True}, marks=pytest.mark.slow),
        pytest.param({"framework": "torch"}, marks=pytest.mark.slow),
    ],
    ids=["tensorflow", "jax", "torch"],
)
def test_a_run_that_is_stopped_and_killed_ends_as_if_it_had_not_been(workers, axes):
    settings = workers.own(NETWORK) | axes | {"steps": 60, "optimizer": Optimizer("adam", 0.01)}
    whole = workers.run("own", **settings)
    job = workers.job("own", checkpoint_s=0.2, **settings)
    folder = RunFolder(Path(job.run_dir))

    stopped = workers.start(job, SLOWLY)
    eventually(folder.checkpoints)
    stopped.send_signal(signal.SIGTERM)
    assert stopped.wait(120) == INTERRUPTED
    assert not folder.draft.exists()

    on_sigterm = folder.checkpoints()[-1]
    killed = workers.start(job, SLOWLY)
    eventually(lambda: not on_sigterm.exists())
    killed.kill()
    killed.wait()

    *_, sound, newest = folder.checkpoints()
    newest.write_bytes(newest.read_bytes()[:1000])
    resumed = workers.finish(job)
    assert f"{newest.name} is damaged" in workers.log(job)
    steps = [int(path.stem.partition("-")[2]) for path in (on_sigterm, sound)]
    assert resumed.timing.resumed_at_steps == steps
    assert sum(resumed.timing.window_steps) == 60
    assert scores(resumed) == scores(whole)
