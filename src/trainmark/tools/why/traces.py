"""`trainmark why TRACE`: the answer from the traces of one or more ranks."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainmark.analysis.cause import diagnose_traces
from trainmark.analysis.labels import one_line
from trainmark.records.split import Timeline
from trainmark.spec.errors import UserError
from trainmark.spec.home import each_text
from trainmark.spec.secrets import known_secrets
from trainmark.tools.conventions import marked_json, write_folder
from trainmark.tools.scripts.view import in_markdown
from trainmark.tools.why.causes import ADVICE, cause_line
from trainmark.traces.timeline import read_timeline

_MOST_KINDS = 5


def read_traces(paths: list[Path]) -> list[Timeline]:
    """In the order of their ranks. Several traces of one rank, or of none, count as one rank's."""
    files = [file for path in paths for file in _files_in(path)]
    by_rank: dict[int | None, list[Timeline]] = defaultdict(list)
    for timeline in map(read_timeline, files):
        by_rank[timeline.rank].append(timeline)
    if len({bool(each.device) for own in by_rank.values() for each in own}) > 1:
        raise UserError("some of the traces have a GPU's work and some have none. Give one run's.")
    return [_joined(by_rank[rank]) for rank in sorted(by_rank, key=lambda rank: rank or 0)]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for pattern in ("*.json", "*.json.gz") for file in path.glob(pattern)]
    if not (files := sorted(file for file in files if file.name != "why.json")):
        raise UserError(f"{path} holds no trace. Their names end in .json or .json.gz.")
    return files


def _joined(timelines: list[Timeline]) -> Timeline:
    total_s = sum(each.seconds for each in timelines)

    def mean(part: str) -> dict[str, float]:
        shares: dict[str, float] = defaultdict(float)
        for each in timelines:
            for name, share in getattr(each, part).items():
                shares[name] += share * each.seconds / total_s
        return {name: round(share, 5) for name, share in shares.items()}

    kernels = dict(sorted(mean("kernels").items(), key=lambda pair: -pair[1]))
    return replace(
        timelines[0], seconds=total_s, device=mean("device"), kernels=kernels, lost=mean("lost")
    )


def _content(ranks: list[Timeline]) -> dict[str, object]:
    whole, diagnosis = _joined(ranks), diagnose_traces(ranks)
    return {
        "device": whole.device or None,
        "device_name": whole.name,
        "total_ms": round(1000 * whole.seconds / len(ranks), 3),
        "kernels": whole.kernels,
        "cause": diagnosis.cause,
        "cause_share": diagnosis.share,
        "rank": diagnosis.rank,
        "ranks": [{"rank": each.rank, "device": each.device or None} for each in ranks],
    }


def as_json(ranks: list[Timeline]) -> str:
    return json.dumps(_content(ranks), indent=2, allow_nan=False)


def write(ranks: list[Timeline], folder: Path) -> None:
    content = each_text(_content(ranks), known_secrets().filtered)
    write_folder(folder, "why", {"why.json": marked_json("why", content).encode()})


def as_text(ranks: list[Timeline], is_markdown: bool = False) -> str:
    def listed(shares: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())

    whole, diagnosis = _joined(ranks), diagnose_traces(ranks)
    length = f"{1000 * whole.seconds / len(ranks):,.1f} ms"
    length += f" on each of {len(ranks)} ranks" * (len(ranks) > 1)
    if whole.device:
        lines = [f"{one_line(str(whole.name))}, for {length}: {listed(whole.device)}."]
    else:
        lines = [f"The host, for {length}, with no work on a GPU: {listed(whole.lost)}."]
    if heaviest := dict(list(whole.kernels.items())[:_MOST_KINDS]):
        lines.append(f"Heaviest kernels: {listed(heaviest)}.")
    lines += [cause_line(diagnosis), ADVICE[diagnosis.cause]]
    if diagnosis.cause == "communication" and len(ranks) == 1:
        lines.append("One rank's trace cannot tell a slow network from a slow rank. Give them all.")
    return "\n".join(f"- {in_markdown(line)}" if is_markdown else line for line in lines)
