"""Combinations that cannot exist, as far as can be told without looking at the hardware."""

from trainmark.spec.run import RunSpec


def unsupported_reason(spec: RunSpec) -> str | None:
    cell, shape = spec.cell, spec.shape
    distributed = shape.total_replicas != 1 or cell.strategy == "mirrored"
    jax, torch = cell.framework == "jax", cell.framework == "torch"
    cudnn = cell.rnn_kernel == "cudnn"
    rules = [
        (cell.precision == "tf32" and shape.kind != "gpu", "TF32 exists only on NVIDIA GPUs."),
        (cudnn and shape.kind != "gpu", "cuDNN runs only on NVIDIA GPUs."),
        (
            cell.precision == "mixed_float16" and shape.kind == "tpu",
            "TPUs have no float16; use mixed_bfloat16.",
        ),
        (torch and shape.kind == "tpu", "The torch engine does not run on TPUs."),
        (torch and distributed, "The torch engine trains on one device, without a strategy."),
        (torch and cudnn and cell.jit, "Keras leaves cuDNN out of what PyTorch compiles."),
        (jax and shape.nodes > 1, "The jax engine trains on the devices of one node."),
        (jax and cell.strategy == "mirrored", "MirroredStrategy is TensorFlow's; use auto."),
        (jax and distributed and cell.loop == "fit", "Under JAX, `loop: fit` takes one device."),
        (jax and cudnn and distributed, "XLA cannot share JAX's cuDNN call among devices."),
        (jax and cudnn and "mixed" in cell.precision, "JAX's cuDNN call has no half types."),
        (
            cell.framework != "tensorflow" and cell.rnn_kernel == "block",
            "The block LSTM is a TensorFlow op.",
        ),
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
    return next((reason for applies, reason in rules if applies), None)
