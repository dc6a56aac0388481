"""twin.py EXTRA STEPS [TOOL]: a plain loop, each step of which takes longer by the share EXTRA.

A step waits for a share of its own time, so the truth holds whatever the machine's speed is.
"""

import itertools
import sys
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

WARMUP_STEPS = 40  # as optimum-benchmark's training scenario has
TURNS = 10


def training_step(extra, tracer=lambda model: nullcontext):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 10)
    )
    optimizer, traced = torch.optim.AdamW(model.parameters()), tracer(model)
    data = torch.utils.data.TensorDataset(torch.rand(19_200, 512), torch.randint(10, (19_200,)))
    loader = torch.utils.data.DataLoader(data, 96, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step():
        started = time.thread_time()  # which stands still while another command has its turn
        x, y = next(batches)
        with traced():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            until = (now := time.thread_time()) + extra * (now - started)
            while time.thread_time() < until:
                pass

    return step


def plainly(extra, steps, **options):
    step = training_step(float(extra), **options)
    for _ in range(steps):
        step()


def with_traceml(extra, steps):
    import traceml_ai

    traceml_ai.init(mode="auto")
    plainly(extra, steps, tracer=lambda model: partial(traceml_ai.trace_step, model))


def with_optimum(extra, steps):
    """Its scenarios run only the models of a few libraries, so this uses their tracker."""
    from optimum_benchmark.trackers.latency import LatencySessionTracker

    step, tracker = training_step(float(extra)), LatencySessionTracker("cpu", "pytorch")
    with tracker.session():
        for _ in range(WARMUP_STEPS + steps):
            with tracker.track():
                step()
        print(tracker.get_latency()[WARMUP_STEPS:].mean)


def with_timer(extras, steps):
    """Both in one process and by turns, as its manual advises against drift."""
    from torch.utils.benchmark import Measurement, Timer

    timers = [
        Timer("step()", globals={"step": training_step(float(extra))})
        for extra in extras.split(",")
    ]
    step_s, _ = (timer.timeit(WARMUP_STEPS).mean for timer in timers)
    turns = [
        [timer.blocked_autorange(min_run_time=step_s * steps / TURNS) for timer in timers]
        for _ in range(TURNS)
    ]
    print(*(Measurement.merge(own)[0].median for own in zip(*turns, strict=True)))


if __name__ == "__main__":
    tools = {"": plainly, "traceml": with_traceml, "optimum": with_optimum, "timer": with_timer}
    tools["".join(sys.argv[3:])](sys.argv[1], int(sys.argv[2]))
