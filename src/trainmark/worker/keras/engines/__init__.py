"""One engine a framework. Each is imported only when it is the one to run."""

import importlib

from trainmark.job import Job
from trainmark.worker.keras.engines.base import Engine

ENGINES = {
    "tensorflow": "tensorflow_engine:TensorFlowEngine",
    "jax": "jax_engine:JaxEngine",
    "torch": "torch_engine:TorchEngine",
}


def start_engine(job: Job, threads: int) -> Engine:
    module, _, name = ENGINES[job.spec.cell.framework].partition(":")
    engine: Engine = getattr(importlib.import_module(f"{__name__}.{module}"), name)(job, threads)
    return engine
