"""With this folder on PYTHONPATH, a worker trains softmax_regression.py in place of Keras."""

import sys

if any(word.endswith("scripts/worker.py") for word in sys.orig_argv):
    from trainmark.worker import process, workload

    process.start_framework = process.prepare
    workload.WORKLOADS["keras"] = "softmax_regression"
