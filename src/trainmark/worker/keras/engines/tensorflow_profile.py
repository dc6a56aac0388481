"""What TensorFlow executed.

The trace names the ops that ran. Their types, and on a CPU their devices, come from the graphs
that the runtime made of the step, after placement and optimization.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from trainmark.worker.observe.profile import HEAVY, Profile
from trainmark.worker.observe.xplane import parsed_by_tensorflow, read_xplane

_COMPILED_CALL = re.compile(r"^(_XlaRun|XlaLaunch|TPUExecute)")
_PASSES_ON = ("Identity", "Enter", "Merge", "Switch", "NextIteration", "Exit")


@contextmanager
def collecting_graphs(into: list[Any]) -> Iterator[None]:
    """Graphs can be had only as a function is first called."""
    context.enable_run_metadata()
    try:
        yield
        into += context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()


def profile(work: Callable[[], object], graphs: list[Any]) -> Profile:
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=2, python_tracer_level=0)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder, options):
            work()
        trace = read_xplane(parsed_by_tensorflow(next(Path(folder).rglob("*.xplane.pb"))))
    return with_graphs(trace, graphs)


def with_graphs(trace: Profile, graphs: list[Any]) -> Profile:
    executed = {event.node for event in trace.events}
    placed = [node for graph in graphs for part in graph.partition_graphs for node in part.node]
    runners = heavy = [node for node in placed if HEAVY.search(node.op) and node.name in executed]
    compiled = trace.compiled or any(_COMPILED_CALL.match(event.op) for event in trace.events)
    # TensorFlow hands single ops to XLA when it has no kernel for them, which is not `jit`.
    compiled = compiled and not heavy
    if compiled:  # the heavy ops are inside XLA's program: these are those that it was given
        runners = [n for n in placed if _COMPILED_CALL.match(n.op) or n.attr["_XlaMustCompile"].b]
        heavy = [
            node
            for graph in graphs
            for function in graph.pre_optimization_graph.library.function
            for node in function.node_def
            if HEAVY.search(node.op)
        ]
    accelerators = [device for device in trace.devices if not device.startswith("CPU")]
    types = [tf.as_dtype(node.attr["T"].type).name for node in heavy if "T" in node.attr]
    users = {edge: user_of(edge, placed) for edge in {copy.op for copy in trace.transfers}}
    return replace(
        trace,
        devices=[node.device.rpartition("device:")[2] for node in runners] or accelerators,
        compute_types=types or trace.compute_types,
        compiled=compiled if trace.events else None,
        transfers=[replace(copy, op=users[copy.op]) for copy in trace.transfers],
    )


def user_of(edge: str, nodes: list[Any]) -> str:
    """The op that a copy between devices feeds. The trace knows only the name of its edge."""
    wanted = edge.encode()
    reached = [n for n in nodes if n.op.endswith("Recv") and n.attr["tensor_name"].s == wanted]
    for source in reached:
        for node in nodes:
            if node not in reached and source.name in (name.split(":")[0] for name in node.input):
                if node.op not in _PASSES_ON:
                    return f"{node.op} ({node.name})"
                reached.append(node)
    return edge
