"""Combinations that cannot exist, as far as can be told without looking at the hardware."""

from trainmark.spec.run import RunSpec

Rules = list[tuple[bool, str]]


def unsupported_reason(spec: RunSpec) -> str | None:
    rules = [*_of_any(spec), *_RULES[spec.workload](spec)]
    return next((reason for applies, reason in rules if applies), None)


def _of_any(spec: RunSpec) -> Rules:
    cell, kind = spec.cell, spec.shape.kind
    return [
        (cell.precision == "tf32" and kind != "gpu", "TF32 exists only on NVIDIA GPUs."),
        (cell.rnn_kernel == "cudnn" and kind != "gpu", "cuDNN runs only on NVIDIA GPUs."),
        (
            cell.precision == "mixed_float16" and kind == "tpu",
            "TPUs have no float16; use mixed_bfloat16.",
        ),
        (cell.framework == "torch" and kind == "tpu", "The torch engine does not run on TPUs."),
        (
            cell.framework != "tensorflow" and cell.rnn_kernel == "block",
            "The block LSTM is a TensorFlow op.",
        ),
        (bool(spec.shape.memory_mb) and kind == "tpu", "A TPU's memory cannot be capped."),
    ]


def _of_pytorch(spec: RunSpec) -> Rules:
    cell, optimizer = spec.cell, spec.training.optimizer
    return [
        (
            (optimizer.name, optimizer.implementation, cell.strategy) == ("sgd", "fused", "fsdp"),
            "PyTorch's fused SGD does not take sharded weights.",
        ),
        (cell.compile_mode != "default" and not cell.jit, "compile_mode needs `jit: true`."),
        (
            spec.training.optimizer.name == "model",
            "A PyTorch module has no optimizer of its own. Name one, or time your script.",
        ),
    ]


def _of_a_command(spec: RunSpec) -> Rules:
    shape = spec.shape
    return [
        (bool(shape.memory_mb) and shape.kind == "gpu", "A command's GPU memory cannot be capped."),
    ]


def _of_all_reduce(spec: RunSpec) -> Rules:
    return [
        (spec.cell.framework != "torch", "The all-reduce is measured with PyTorch."),
        (spec.shape.total_replicas == 1, "An all-reduce needs two replicas or more."),
    ]


def _of_keras(spec: RunSpec) -> Rules:
    cell, shape, network, optimizer = spec.cell, spec.shape, spec.network, spec.training.optimizer
    native = "It needs a PyTorch module, under `framework: torch` and `loop: tuned`."
    distributed = shape.total_replicas != 1 or cell.strategy == "mirrored"
    jax, torch = cell.framework == "jax", cell.framework == "torch"
    cudnn = cell.rnn_kernel == "cudnn"
    return [
        (bool(network.library), f"A network from {network.library} does not train through Keras."),
        (network.task != "classification", f"Keras is not given {network.task} here. {native}"),
        (cell.accumulate > 1, f"Keras does not split a batch into micro-batches. {native}"),
        (cell.checkpointing, f"Keras does not recompute a built model's layers. {native}"),
        (cell.strategy == "fsdp", f"Keras has no FSDP. {native}"),
        (cell.precision == "bfloat16", f"Keras keeps its weights in float32 here. {native}"),
        (bool(optimizer.implementation), f"Keras's optimizers have one implementation. {native}"),
        (cell.compile_mode != "default", f"Keras has no modes of compiling. {native}"),
        (
            not spec.data.has_one_input,
            f"A Keras model is given one array of inputs. {native}",
        ),
        (
            bool(optimizer.clip_norm) and distributed and not jax,
            "Keras would clip each replica's gradients, and not their sum.",
        ),
        (
            bool(optimizer.weight_decay) and optimizer.name != "adamw",
            "Keras does not add weight decay to the gradients, so it needs adamw.",
        ),
        (torch and distributed, "Keras on PyTorch trains on one device, without a strategy."),
        (torch and cudnn and cell.jit, "Keras leaves cuDNN out of what PyTorch compiles."),
        (jax and shape.nodes > 1, "The jax engine trains on the devices of one node."),
        (jax and cell.strategy == "mirrored", "MirroredStrategy is TensorFlow's; use auto."),
        (jax and distributed and cell.loop == "fit", "Under JAX, `loop: fit` takes one device."),
        (jax and cudnn and distributed, "XLA cannot share JAX's cuDNN call among devices."),
        (jax and cudnn and "mixed" in cell.precision, "JAX's cuDNN call has no half types."),
        (
            cell.framework == "tensorflow" and cell.jit and cell.rnn_kernel in ("cudnn", "block"),
            f"XLA cannot compile the {cell.rnn_kernel} kernel.",
        ),
        (
            cell.rnn_kernel == "block" and cell.precision == "mixed_bfloat16",
            "The block LSTM op has no bfloat16 kernel.",
        ),
        (cell.loop == "fit" and shape.nodes > 1, "Keras's fit does not run across nodes."),
    ]


_RULES = {
    "keras": _of_keras,
    "torch": _of_pytorch,
    "external": _of_a_command,
    "all-reduce": _of_all_reduce,
}
