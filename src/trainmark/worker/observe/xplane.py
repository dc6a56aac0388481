"""The .xplane.pb traces of TensorFlow and JAX. Each framework brings its own parser."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.worker.observe.profile import HEAVY, Event, Profile, Transfer, type_name

_ACCELERATOR = re.compile(r"/device:([GT]PU:\d+)")
_TF_OP = re.compile(r"([^\s:]+):(_?[A-Z]\w*)")
# Such as: %psum.7 = f32[8]{0} all-reduce(f32[8]{0} %sum), channel_id=1
_HLO_LINE = re.compile(r"%?(?P<name>\S+) = .*? (?P<opcode>[a-z][\w-]*)\(\(?(?P<type>\w+(?=\[))?")
_UNTELLING = ("custom-call", "command_buffer")
_TPU_COPIES = {"tpu::System::TransferToDevice": True, "tpu::System::TransferFromDevice": False}
_GPU_COPIES = {"MemcpyH2D": True, "MemcpyD2H": False}


class Entry(NamedTuple):
    plane: str
    line: str
    name: str
    start_us: float
    duration_us: float
    stats: dict[str, Any]


def parsed_by_jax(path: Path) -> Iterator[Entry]:
    import jax

    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            for event in line.events:
                times = event.start_ns / 1e3, event.duration_ns / 1e3
                yield Entry(plane.name, line.name, event.name, *times, dict(event.stats))


def parsed_by_tensorflow(path: Path) -> Iterator[Entry]:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes:
        words = {number: stat.name for number, stat in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                name = plane.event_metadata[event.metadata_id].name
                times = line.timestamp_ns / 1e3 + event.offset_ps / 1e6, event.duration_ps / 1e6
                stats = {words[stat.metadata_id]: _value(stat, words) for stat in event.stats}
                yield Entry(plane.name, line.name, name, *times, stats)


def _value(stat: Any, words: dict[int, str]) -> Any:
    kind = stat.WhichOneof("value") or "str_value"
    return words.get(stat.ref_value, "") if kind == "ref_value" else getattr(stat, kind)


def read_xplane(entries: Iterable[Entry]) -> Profile:
    events: list[Event] = []
    transfers: list[Transfer] = []
    devices: list[str] = []
    compiled = False
    for entry in entries:
        on_device = _ACCELERATOR.fullmatch(entry.plane)
        place = on_device[1] if on_device else "host"
        # A device's other lines show the same time again: by module, by name scope or by step.
        if "/device:" in entry.plane and not (
            on_device and (entry.line == "XLA Ops" or entry.line.startswith("Stream"))
        ):
            continue
        if transfer := _transfer(entry, place):
            transfers.append(transfer)
        if not (event := _event(entry, place)):
            continue
        events.append(event)
        from_xla = "hlo_op" in entry.stats or entry.line == "XLA Ops"
        compiled |= from_xla
        if on_device and (from_xla or HEAVY.search(event.op)):
            devices.append(place)
        elif from_xla:
            devices.append(f"CPU:{entry.stats.get('device_ordinal', 0)}")
    types = [event.dtype for event in events if event.dtype and HEAVY.search(event.op)]
    return Profile(events, devices, types, compiled if events else None, transfers)


def _transfer(entry: Entry, place: str) -> Transfer | None:
    stats = entry.stats
    if entry.name in _TPU_COPIES:
        return Transfer(_TPU_COPIES[entry.name], int(stats["size"]), entry.name)
    size = re.search(r"\bsize:(\d+)", stats.get("memcpy_details", ""))
    if not size or entry.name not in _GPU_COPIES or place == "host":  # which lists it again
        return None
    cause = stats.get("edge_name") or stats.get("hlo_op") or _launcher(stats) or entry.name
    return Transfer(_GPU_COPIES[entry.name], int(size[1]), cause)


def _launcher(stats: dict[str, Any]) -> str:
    """The `node:Op` that launched a kernel. Older profilers have it only as an annotation."""
    return str(stats.get("tf_op") or stats.get("annotation", "").partition("#")[0])


def _event(entry: Entry, place: str) -> Event | None:
    name, stats, node = entry.name, entry.stats, ""
    operand = re.search(r"(\w+)\[", stats.get("shape", ""))
    dtype = operand and operand[1]
    if place != "host" and (line := _HLO_LINE.match(name)):
        name, dtype = line["name"], line["type"]
        op = _unnumbered(name) if line["opcode"] in ("fusion", *_UNTELLING) else line["opcode"]
    elif "hlo_op" in stats:
        op = _unnumbered(stats["hlo_op"])
        op = name[:80] if op in _UNTELLING else op
    elif place != "host":
        launcher = None if name.startswith("Mem") else _TF_OP.fullmatch(_launcher(stats))
        node, op = launcher.groups() if launcher else ("", name[:80])
    elif match := _TF_OP.fullmatch(name):
        name, op = node, _ = match.groups()
    elif name.endswith("ProcessAsync::Start"):
        name = node = stats.get("name", "")
        op = stats.get("kernel_type", "")
    else:
        return None
    where = place, entry.line, entry.start_us, entry.duration_us
    return Event(op, name, *where, node, dtype and type_name(dtype))


def _unnumbered(instruction: str) -> str:
    return re.sub(r"[._]\d+", "", instruction)
