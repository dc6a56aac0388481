"""From a hardware profile's shape to TensorFlow's devices and strategy."""

import json
import os
import re
import sys
from typing import Any

import tensorflow as tf

from trainmark.machine.programs import ask
from trainmark.spec.errors import UserError
from trainmark.spec.run import Shape
from trainmark.spec.world import World
from trainmark.worker.memory_cap import share_of_gpu


def claim_devices(shape: Shape) -> list[Any]:
    """Make only the profile's devices exist, and give the GPUs found among them."""
    gpus = tf.config.list_physical_devices("GPU")[: shape.replicas if shape.kind == "gpu" else 0]
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus if share_of_gpu(shape) else ():
        capped = tf.config.LogicalDeviceConfiguration(memory_limit=shape.memory_mb)
        tf.config.set_logical_device_configuration(gpu, [capped])
    if shape.kind == "cpu" and (shape.replicas or 1) > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * (shape.replicas or 1)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
    return list(gpus)


def why_no_gpu() -> str:
    """TensorFlow names the library that it missed only in a verbose log, and only as it starts."""
    if not tf.test.is_built_with_gpu_support():
        return "This is its CPU build. Install tensorflow[and-cuda], or use a container."
    program = "import tensorflow as tf; tf.config.list_physical_devices()"
    verbose = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    log = ask([sys.executable, "-P", "-c", program], seconds=300, environment=verbose).errors
    if missed := re.findall(r"Could not load dynamic library '(.+?)'; dlerror: ([^;\n]+)", log):
        return " ".join(f"It could not load {name} ({cause})." for name, cause in missed)
    refusal = re.search(r"(failed call to cuInit|Ignoring visible gpu device).*", log)
    return refusal[0] if refusal else ""


def make_strategy(shape: Shape, mirrored: bool, tpu_address: str | None) -> Any:
    if shape.kind == "tpu":
        return _tpu_strategy(shape, tpu_address)
    devices = [f"/device:{shape.kind.upper()}:{index}" for index in range(shape.replicas or 1)]
    if shape.nodes > 1:
        if shape.kind == "cpu" and len(devices) > 1:
            raise UserError("Across nodes TensorFlow has one CPU replica a node. Set replicas: 1.")
        world = World.here()
        task = {"type": "worker", "index": world.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": world.peers}, "task": task})
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=all_reduce(shape))
    if len(devices) > 1 or mirrored:
        return tf.distribute.MirroredStrategy(devices)
    return tf.distribute.get_strategy()


def all_reduce(shape: Shape) -> Any:
    """Left to itself, TensorFlow passes gradients round a ring over gRPC, even between GPUs."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    chosen = kinds.NCCL if shape.kind == "gpu" else kinds.AUTO
    return tf.distribute.experimental.CommunicationOptions(implementation=chosen)


def _tpu_strategy(shape: Shape, address: str | None) -> Any:
    # Without "local" or a grpc:// address, the resolver asks a cloud metadata server.
    target = f"grpc://{address.removeprefix('grpc://')}" if address else "local"
    if not address and not tf.config.list_physical_devices("TPU"):
        raise UserError(
            "Given less hardware than asked: TensorFlow sees no TPU. It needs the tpu image, or "
            "tensorflow-tpu on the host."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(target)
    if address:
        tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    cores = topology.num_tasks * topology.num_tpus_per_task
    if cores < (shape.replicas or 1):
        raise UserError(f"Given less hardware than asked: {cores} of {shape.replicas} TPU cores.")
    chosen = shape.replicas and tf.tpu.experimental.DeviceAssignment.build(
        topology, num_replicas=shape.replicas
    )
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=chosen)
