"""Trace TensorFlow's GPU step on a CPU, and look up each op in the CUDA build's kernel registry.

    gpu_kernels.py JOB.json...    prints a JSON list of findings for each job

It needs the CUDA build of TensorFlow, and neither a GPU nor NVIDIA's libraries.
"""

import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from trainmark.job import Job
from trainmark.worker import process

# Their results depend on a tensor's shape alone, so nothing is copied for them.
SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
# cuDNN's own interface has these on the host: a length for each sample, and a few bytes of state.
WANTED_ON_HOST = {"sequence_lengths", "host_reserved"}


@cache
def registered(op_type):
    from tensorflow.python.framework import kernels

    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [k for device in ("GPU", "DEFAULT") for k in found if k.device_type == device]


def gpu_kernel(op_type, types_of):
    def fits(constraint):
        return set(types_of(constraint.name)) <= set(constraint.allowed_values.list.type)

    usable = (k for k in registered(op_type) if not k.label and all(map(fits, k.constraint)))
    return next(usable, None)


def kernel_of(op):
    def types_of(name):
        attribute = op.node_def.attr[name]
        return list(attribute.list.type) or [attribute.type]

    return gpu_kernel(op.type, types_of)


def named_inputs(op):
    inputs = iter(op.inputs)
    for argument in op.op_def.input_arg:
        count = 1
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        for _ in range(count):
            yield argument.name, next(inputs)


def flattened(function):
    """One graph, with calls inlined and loops lowered as the runtime does before placing ops."""
    import tensorflow as tf
    from tensorflow.python.framework import convert_to_constants

    definition = convert_to_constants._run_inline_graph_optimization(function, True, True)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    return graph


def made_from(sources):
    """Every tensor whose values depend on those of `sources`."""
    reached, queue = set(sources), list(sources)
    while queue:
        tensor = queue.pop()
        for op in tensor.consumers():
            decides = op.type == "Switch" and tensor is not op.inputs[0]
            if op.type not in SHAPE_ONLY and not decides:
                fresh = [output for output in op.outputs if output not in reached]
                reached.update(fresh)
                queue += fresh
    return reached


def findings(function, arrays):
    graph = flattened(function)
    sources = [graph.get_tensor_by_name(tensor.name) for tensor in function.inputs[:arrays]]
    found = set()
    for source in sources:
        kernel = gpu_kernel("_Arg", lambda _, source=source: [source.dtype.as_datatype_enum])
        if kernel is None or kernel.host_memory_arg:
            found.add(f"The {source.dtype.name} dataset is pinned to the host.")
    from_data = made_from(sources)
    for op in graph.get_operations():
        types = "/".join(dict.fromkeys(t.dtype.name for t in op.inputs or op.outputs))
        if op.type == "Placeholder":
            continue
        if (kernel := kernel_of(op)) is None:
            found.add(f"{op.type} of {types} has no GPU kernel.")
            continue
        for name, tensor in named_inputs(op):
            on_host = name in kernel.host_memory_arg and name not in WANTED_ON_HOST
            if on_host and tensor in from_data and tensor.dtype.is_numeric:
                found.add(f"{op.type} of {types} takes values of the batch to the host.")
    return sorted(found)


def examine(job):
    import keras
    import tensorflow as tf

    from trainmark.worker.feed import Split
    from trainmark.worker.keras.engines import start_engine
    from trainmark.worker.keras.task import build_task

    keras.backend.clear_session()
    spec, rnn = job.spec, sys.modules["keras.src.backend.tensorflow.rnn"]
    split = Split.open(Path(job.data_dir), "train", spec.data.train_samples)
    engine = start_engine(job, 1)
    engine.shape = replace(spec.shape, kind="gpu")  # its devices stay CPUs; nothing is run
    rnn._is_gpu_available = lambda: False
    with engine.scope():
        task = build_task(spec, job.source, np.array(split.x[:2]), np.array(split.y[:2]))
    rnn._is_gpu_available = lambda: True
    data = engine.put(np.asarray(split.x), np.asarray(split.y))
    order = np.arange(spec.cell.batch)[None]
    found, ops = [], set()
    for steps in (engine.training_steps(task), engine.test_steps(task)):
        outer = tf.function(lambda data, steps=steps: steps(data, order), autograph=False)
        function = outer.get_concrete_function(data)
        found += findings(function, len(tf.nest.flatten(data)))
        definition = function.graph.as_graph_def()
        ops |= {node.op for inner in definition.library.function for node in inner.node_def}
    return {"findings": sorted(set(found)), "ops": sorted(ops)}


def main():
    jobs = [Job.read(Path(path)) for path in sys.argv[1:] if path != "--unpacked"]
    process.start_framework(jobs[0].spec.cell, jobs[0].spec.shape, 1)
    import tensorflow as tf

    from trainmark.worker.keras.engines import tensorflow_ops

    assert tf.test.is_built_with_cuda(), tf.__file__
    if "--unpacked" in sys.argv:
        tensorflow_ops.packed, tensorflow_ops.unpacked = lambda a: a, lambda batch, _: batch
    print(json.dumps([examine(job) for job in jobs]))
    process.leave(0)


if __name__ == "__main__":
    main()
