"""Lower the JAX engine's step for an accelerator, on a CPU.

jax_lowering.py PLATFORM JOB.json    prints the program
"""

import sys
from pathlib import Path

import numpy as np

from trainmark.job import Job
from trainmark.worker import process


def main():
    platform, job = sys.argv[1], Job.read(Path(sys.argv[2]))
    spec = job.spec
    process.start_framework(spec.cell, spec.shape, 1)
    import jax

    from trainmark.worker.feed import Split
    from trainmark.worker.keras.engines import start_engine
    from trainmark.worker.keras.task import build_task

    split = Split.open(Path(job.data_dir), "train", spec.data.train_samples)
    engine = start_engine(job, 1)
    task = build_task(spec, job.source, np.array(split.x[:2]), np.array(split.y[:2]))
    if platform == "cuda":
        from jaxlib import gpu_rnn

        jax.default_backend = lambda: "gpu"  # which is how Keras chooses its kernels
        gpu_rnn.compute_rnn_workspace_reserve_space_sizes = lambda *_: (64, 64)  # asks a GPU
    data = engine.put(np.asarray(split.x), np.asarray(split.y))
    steps = engine.training_steps(task)
    try:
        steps(data, np.arange(spec.cell.batch)[None])
    except NotImplementedError:  # a CPU cannot run cuDNN, but the step has been traced
        assert engine.traced
    print(engine.traced.lower(lowering_platforms=(platform,)).as_text())
    process.leave(0)


if __name__ == "__main__":
    main()
