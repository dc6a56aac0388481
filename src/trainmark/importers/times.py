"""Whether a column of times is a running clock, and how a stretch of time falls into epochs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from statistics import median

from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError

MAX_EPOCHS = 100_000
SPREAD = "Its file does not time each epoch, so the time that it gives is spread evenly."
Span = tuple[float, float, float]  # from and to, in epochs done, and the seconds between


def check_length(epochs: float) -> None:
    if not abs(epochs) <= MAX_EPOCHS:
        raise UserError(f"it has over {MAX_EPOCHS:,} epochs, the limit. Import a part of it.")


def may_be_a_clock(header: str, by_epoch: Mapping[int, Decimal]) -> bool:
    """Times of single epochs scatter. A clock climbs by even steps, and falls only at a restart."""
    name, times = plain(header), [float(time) for time in by_epoch.values()]
    # koshian2's `times` are of single epochs. `Time (s)` has the same letters, and may not be.
    if header.strip().lower() == "times" or "epoch" in name or len(times) < 2:
        return False
    pairs = list(itertools.pairwise(zip(by_epoch, times, strict=True)))
    rises = [(after - before) / (b - a) for (a, before), (b, after) in pairs if after > before]
    others = len(pairs) - len(rises)
    if not others and times[-1] > times[0] * 1.5:
        return len(times) > 2 or "duration" not in name
    if len(rises) <= others or "duration" in name:
        return False
    step = median(rises)
    even = sum(abs(rise - step) <= step / 4 for rise in rises) >= 0.75 * len(rises)
    if not others:  # a slow start hides how much the clock has grown
        return "elapsed" in name or len(rises) > 3 or (even and len(rises) > 1)
    long_climbs = len(rises) >= max(4, 3 * others) and times[1] > times[0]
    return step > min(times) * 0.5 if not even else long_climbs or step > min(times) * 0.3


def spread(spans: Iterable[Span]) -> dict[int, float]:
    """Seconds by epoch, for the epochs that the spans cover. The last may end early."""
    seconds: dict[int, float] = defaultdict(float)
    covered: dict[int, float] = defaultdict(float)
    last = -math.inf
    for begin, end, duration in spans:
        check_length(end - min(begin, 0))
        if end <= begin:
            seconds[math.ceil(end)] += duration
            continue
        last = max(last, end)
        for epoch in range(math.floor(begin) + 1, math.ceil(end) + 1):
            share = min(end, epoch) - max(begin, epoch - 1)
            seconds[epoch] += duration * share / (end - begin)
            covered[epoch] += share
    whole = (e for e in covered if math.isclose(covered[e], min(1, last - e + 1), abs_tol=1e-3))
    return {epoch: float(f"{seconds[epoch]:.14g}") for epoch in whole if seconds[epoch] > 0}
