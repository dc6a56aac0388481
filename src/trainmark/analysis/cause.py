"""From the split of a step to the one cause that costs most, and its place."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from trainmark.records.split import Line, RankSplit, Split, Timeline
from trainmark.watcher.phases import PHASES
from trainmark.watcher.setup import Place

# Of a step. If nothing loses so much, the step is bound by what it has to compute.
LEAST_SHARE = 0.2
_STALL = 0.25  # of the usual step, by which one must be longer to have stalled
_OF_THE_CAUSE = 0.25  # that a line must hold, to be called its place


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    share: float  # of a step, that it takes
    where: Place | None = None
    rank: int | None = None  # that the others wait for


def shares_of(ranks: Iterable[RankSplit]) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for rank in ranks:
        for phase in PHASES:
            seconds[phase] += sum(rank.seconds[phase])
    return {phase: spent / sum(seconds.values()) for phase, spent in seconds.items()}


def in_words(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005)


def diagnose(split: Split) -> Diagnosis:
    by_turns = _waits_by_turns(split.ranks)
    cause, share, slowest = _costliest([_lost(rank) for rank in split.ranks], by_turns)
    if cause == "straggler" and by_turns > share / 2:
        return Diagnosis(cause, share)
    rank = split.ranks[slowest]
    where = _place(cause, share, rank, split)
    is_waited_for = len(split.ranks) > 1 and cause in ("straggler", "stalls")
    return Diagnosis(cause, share, where, rank.rank if is_waited_for else None)


def diagnose_traces(timelines: Sequence[Timeline]) -> Diagnosis:
    cause, share, slowest = _costliest([each.lost for each in timelines])
    rank = timelines[slowest].rank
    return Diagnosis(cause, share, rank=rank if cause == "straggler" else None)


def _waits_by_turns(ranks: Sequence[RankSplit]) -> float:
    """With batches of unequal length, it is another rank in each step that keeps all waiting."""
    waits = [rank.seconds["communication"] for rank in ranks]
    if len(set(map(len, waits))) > 1:
        return 0.0
    of_the_network = sum(map(min, zip(*waits, strict=True)))
    return (min(map(sum, waits)) - of_the_network) / sum(map(sum, ranks[0].seconds.values()))


def _costliest(
    ranks: Sequence[Mapping[str, float]], by_turns: float = 0.0
) -> tuple[str, float, int]:
    """The slowest rank waits least in the all-reduce. What the others wait longer is for it."""
    waits = [each["communication"] for each in ranks]
    slowest = waits.index(min(waits))
    lost = dict(ranks[slowest])
    if others := [each for n, each in enumerate(ranks) if n != slowest]:
        waited = median(each["communication"] for each in others) - waits[slowest]
        # What only it loses makes it the straggler. A stall is named as such on any rank.
        shared = ("input", "host", "optimizer")
        if waited >= LEAST_SHARE:
            lost |= {c: min(lost[c], median(each[c] for each in others)) for c in shared}
        lost["straggler"] = waited - (lost["stalls"] - median(each["stalls"] for each in others))
        lost["straggler"] += by_turns
        lost["communication"] -= by_turns
    cause = max(lost, key=lambda each: lost[each])
    if lost[cause] < LEAST_SHARE:
        return "compute", max(0.0, 1 - sum(max(0.0, each) for each in lost.values())), slowest
    return cause, lost[cause], slowest


def _lost(rank: RankSplit) -> dict[str, float]:
    shares, other = shares_of([rank]), rank.seconds["other"]
    steps = list(map(sum, zip(*rank.seconds.values(), strict=True)))
    usual, least = sorted(other)[len(other) // 4], _STALL * median(steps)
    stalls = sum(each - usual for each in other if each - usual > least) / sum(steps)
    lost = {phase: shares[phase] for phase in ("input", "optimizer", "communication")}
    lost |= {"stalls": stalls, "host": shares["other"] - stalls}
    if rank.timeline:
        # A GPU also idles between the kernels of a pass. The profiler slows the host, so the
        # device's work is set against the step as it is without the profiler.
        timeline = rank.timeline
        busy_s = timeline.seconds * (1 - timeline.device["idle"])
        idle = 1 - busy_s / (timeline.steps * fmean(steps)) if timeline.steps else 0.0
        lost["host"] = max(lost["host"], idle - lost["input"] - stalls)
    return lost


def _place(cause: str, share: float, rank: RankSplit, split: Split) -> Place | None:
    total_s, steps = sum(map(sum, rank.seconds.values())), len(rank.seconds["other"])

    def heaviest(lines: Iterable[Line], less: Mapping[Place, float] | None = None) -> Place | None:
        seconds = {p: s - (less or {}).get(p, 0.0) for p, s in _by_place(lines).items()}
        place = max(seconds, key=lambda each: seconds[each], default=None)
        return place if place and seconds[place] >= _OF_THE_CAUSE * share * total_s else None

    def of(*phases: str) -> list[Line]:
        return [line for line in rank.lines if line.phase in phases]

    if cause == "straggler":
        other = next(each for each in split.ranks if each is not rank)
        return heaviest(rank.lines, _by_place(other.lines))
    if cause == "stalls":
        return heaviest(line for line in of("other") if line.steps <= 0.75 * steps)
    if cause == "communication":
        return heaviest(of("communication")) or heaviest(of("backward"))
    if cause != "host":
        return heaviest(of("forward" if cause == "compute" else cause))
    if (setup := split.setup) and setup.detects_anomalies and "anomaly" in setup.sites:
        return setup.sites["anomaly"]
    syncs = [line for line in rank.lines if line.syncs and setup and setup.device != "cpu"]
    breaks = setup.graph_breaks if setup else []
    return heaviest(syncs) or heaviest(of("other")) or next(iter(breaks), None)


def _by_place(lines: Iterable[Line]) -> dict[Place, float]:
    seconds: dict[Place, float] = defaultdict(float)
    for line in lines:
        seconds[line.place] += line.seconds
    return seconds
