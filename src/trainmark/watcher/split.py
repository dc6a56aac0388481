"""Where the time of a PyTorch script's steps goes, in a pass of its own after the timed one."""

import json
import linecache
import os
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, astuple
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from trainmark.watcher.channel import Report, settings
from trainmark.watcher.feeding import Feeding
from trainmark.watcher.patching import around
from trainmark.watcher.phases import Phases, by_phase
from trainmark.watcher.setup import Place
from trainmark.watcher.stacks import Sampled, Sampler
from trainmark.watcher.stopwatch import stopwatch
from trainmark.watcher.survey import Survey

# In the settings' folder. While the first exists, orders are split. Ranks answer in the second.
ASKED, ANSWER = "splitting", "split-"
_MOST_PLACES = 24
_SYNCS = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(|\b(float|bool)\(")


class Splitter:
    def __init__(self, torch: Any, feeding: Feeding) -> None:
        self._torch, self._survey = torch, Survey(torch)
        self._folder = Path(settings().folder)
        self._phases: Phases | None = None
        self._sampler: Sampler | None = None
        self._sampled: list[Sampled] = []  # in each step
        self._followed: set[int] = set()
        self._has_paused = False
        loaders, fetchers = torch.utils.data.dataloader, torch.utils.data._utils.fetch
        around(loaders.DataLoader, "__iter__")(partial(self._during, "input"))
        around(loaders._BaseDataLoaderIter, "__next__")(self._take_batch)
        around(fetchers._MapDatasetFetcher, "fetch")(self._fetch)
        around(fetchers._IterableDatasetFetcher, "fetch")(self._fetch)
        around(torch.autograd, "backward")(self._backward)
        around(stopwatch, "end_step")(self._end_step)
        feeding.before.append(self._before_a_pass)
        feeding.wrappers.append(partial(self._during, "forward"))
        optimizers, uncompiled = import_module("torch.optim.optimizer"), torch._disable_dynamo
        optimizers.register_optimizer_step_pre_hook(uncompiled(lambda *a: self._before_update(*a)))
        optimizers.register_optimizer_step_post_hook(uncompiled(lambda *_: self._after_update()))
        stopwatch.additions.append(self._answer)

    def _during(self, phase: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._phases and self._is_the_rank():
            return self._phases.during(phase, call, *args, **kwargs)
        return call(*args, **kwargs)

    def _is_the_rank(self) -> bool:
        """Not a loader's process, nor a thread that reads ahead."""
        return bool(self._sampler and self._sampler.watches_this_thread())

    def _take_batch(self, original: Any, batches: Any) -> Any:
        if self._phases:
            self._survey.see_batch(batches)
        return self._during("input", original, batches)

    def _before_a_pass(self, model: Any, *_: object) -> None:
        if not self._phases and self._survey.device is not None:
            return
        self._survey.see_pass(model)
        if self._phases and self._survey.is_ddp(model) and id(model) not in self._followed:
            self._followed.add(id(model))
            self._phases.follow_gradients(model.parameters())

    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._phases:
            self._survey.see_backward()
        return self._during("backward", original, *args, **kwargs)

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Lightning does the whole step in a closure, which is no work of the optimizer's."""
        if not self._phases:
            return None
        self._survey.see_update(optimizer)
        self._phases.enter("optimizer")
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._during, "other", closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._during, "other", args[1]), *args[2:]), kwargs
        return None

    def _after_update(self) -> None:
        if self._phases:
            self._phases.leave()

    def _end_step(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._phases and self._sampler:
            self._phases.end_step(is_timed := stopwatch._is_running)
            self._sampled += [self._sampler.take()] * is_timed
            self._survey.end_step()
        original(*args, **kwargs)
        if self._has_paused and (self._folder / ASKED).exists():
            device = self._survey.device or self._torch.device("cpu")
            self._phases = phases = Phases(self._torch, device)
            self._sampler, self._sampled = Sampler(lambda: phases.current), []
            self._followed.clear()
        self._has_paused = False

    def _fetch(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A loader's process samples itself, and leaves its lines in a file for its rank."""
        if not (self._torch.utils.data.get_worker_info() and (self._folder / ASKED).exists()):
            return original(*args, **kwargs)
        sampler = Sampler(lambda: "input")
        try:
            return original(*args, **kwargs)
        finally:
            sampler.stop()
            lines = [[*astuple(p), s] for (_, _, p), s in sampler.take().items() if p]
            rank = import_module("multiprocessing").parent_process().pid
            with suppress(OSError), (self._folder / f"fetched-{rank}").open("a") as file:
                file.write(f"{json.dumps(lines)}\n")

    def _answer(self, report: Report) -> None:
        self._has_paused = True
        if not (self._phases and self._sampler):
            return
        self._sampler.stop()
        steps, self._phases = self._phases.finish(), None
        seconds: dict[tuple[str, Place], float] = defaultdict(float)
        seen_in: Counter[tuple[str, Place]] = Counter()
        for step, sampled in zip(steps, self._sampled, strict=True):
            for (hooked, phase, place), spent in sampled.items():
                moved = min(spent, step[hooked])
                step[hooked] -= moved
                step[phase] += moved
                if place:
                    seconds[phase, place] += spent
            seen_in.update({(phase, place) for _, phase, place in sampled if place})
        if fetched := self._fetched():
            # The rank only waits, so its wait is shared out among the lines of the workers.
            scale = sum(step["input"] for step in steps) / sum(fetched.values())
            seconds = {key: spent for key, spent in seconds.items() if key[0] != "input"}
            seconds |= {("input", place): scale * spent for place, spent in fetched.items()}
        lines = [
            {
                "phase": phase,
                "place": asdict(place),
                "seconds": round(seconds[phase, place], 6),
                "steps": seen_in[phase, place] or len(steps),
                "syncs": bool(_SYNCS.search(linecache.getline(place.file, place.line))),
            }
            for phase, place in sorted(seconds, key=lambda key: -seconds[key])[:_MOST_PLACES]
        ]
        answer = {"rank": report.rank, "seconds": by_phase(steps), "lines": lines}
        answer["setup"] = asdict(self._survey.setup(sys._getframe(), report.size))
        (self._folder / f"{ANSWER}{os.getpid()}").write_text(json.dumps(answer))

    def _fetched(self) -> dict[Place, float]:
        seconds: dict[Place, float] = defaultdict(float)
        with suppress(OSError):
            text = (self._folder / f"fetched-{os.getpid()}").read_text()
            for batch in text.rpartition("\n")[0].splitlines():
                for *place, spent in json.loads(batch):
                    seconds[Place(*place)] += spent
        return seconds
