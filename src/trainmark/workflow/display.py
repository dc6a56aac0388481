"""The events of an invocation as one live display on a terminal, and as lines anywhere else."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainmark import events

_PAUSE_S = 1.0
# The display shares the machine with timed runs, so it slows down where looking costs more.
_MOST_CPU_SHARE = 0.005
_MOST_ALIVE = 4


class Tally:
    """How far the invocation has come. Several runs may be alive at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = 0
        self.alive: dict[str, str] = {}  # by run, its title
        self.own_estimates: dict[str, int] = {}  # of the seconds left, by run
        self.ended: dict[str, str] = {}  # by run, its status
        self.activity = "Planning"
        self.answers: list[str] = []
        self.is_stopping = self.names_a_cause = False
        self._clock = clock
        self._first_start: float | None = None
        self._last_end = 0.0
        self._nearly_ended = 0  # those that were alive beside the run that ended last

    def add(self, event: events.Event) -> None:
        match event:
            case events.Planned(runs):
                self.total += runs
            case events.Working(activity):
                self.activity = activity
            case events.Started(run, title):
                self.alive[run] = title
                if self._first_start is None:
                    self._first_start = self._clock()
            case events.Progressed(run, seconds_left):
                self.own_estimates[run] = seconds_left
            case events.Paused(run):
                self.alive.pop(run, None)
            case events.Ended(run, status=status):
                self.alive.pop(run, None)
                self.ended[run] = status
                self._last_end, self._nearly_ended = self._clock(), len(self.alive)
            case events.Concluded(text):
                self.answers.append(text)
            case events.Failure():
                self.names_a_cause = True
            case events.Stopping():
                self.is_stopping = True

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the runs that have ended. None where that pace tells nothing."""
        if not self.ended or self._first_start is None:
            return None
        done = len(self.ended) + self._nearly_ended
        each_s = (self._last_end - self._first_start) / done
        left_s = each_s * (self.total - done) - (self._clock() - self._last_end)
        return left_s if left_s > 0 else None


class Display:
    def __init__(self, terminal: TextIO, reader: events.Reader) -> None:
        self.tally, self._reader = Tally(), reader
        # Notebooks and CI set FORCE_COLOR, which rich would take for a terminal.
        self._console = Console(file=terminal, force_terminal=terminal.isatty(), highlight=False)
        self._said: set[str] = set()

    @contextmanager
    def showing(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[done], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event) -> None:
        live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        # The terminal may be gone, which is no reason to lose a run.
        with suppress(OSError), live:
            self._console.show_cursor()  # or a kill would leave it hidden
            while not done.is_set():
                started_s = time.thread_time()
                self.tell_news()
                if self._console.is_interactive:
                    live.update(self.picture(), refresh=True)
                done.wait(max(_PAUSE_S, (time.thread_time() - started_s) / _MOST_CPU_SHARE))
            self.tell_news()

    def tell_news(self) -> None:
        for event in self._reader.news():
            is_repeated = isinstance(event, events.Ended) and event.run in self.tally.ended
            self.tally.add(event)
            if not is_repeated and (line := self._line(event)) and line not in self._said:
                self._said.add(line)
                self._console.print(Text(line), soft_wrap=True)

    def _line(self, event: events.Event) -> str:
        if not isinstance(event, events.Ended):
            return event.text if isinstance(event, events.Notice) else ""
        count = f"[{len(self.tally.ended)}/{self.tally.total}]"
        if event.status != "ok":
            return f"{count} {event.line()}"
        left = _about(self.tally.seconds_left)
        return "" if self._console.is_interactive else f"{count} {event.title}: ok{left}"

    def picture(self) -> Group:
        tally = self.tally
        lines = [
            f"Training {title}{_about(tally.own_estimates.get(run))}"
            for run, title in list(tally.alive.items())[:_MOST_ALIVE]
        ]
        if len(tally.alive) > _MOST_ALIVE:
            lines.append(f"and {len(tally.alive) - _MOST_ALIVE} more")
        bar = Table.grid(padding=(0, 1))
        if tally.total:
            done = f"{len(tally.ended)} of {tally.total} runs done{_about(tally.seconds_left)}"
            bar.add_row(ProgressBar(tally.total, len(tally.ended), width=24), done)
        text = "\n".join(lines) or tally.activity
        return Group(bar, Text(text, style="dim", no_wrap=True, overflow="ellipsis"))


def _about(seconds_left: float | None) -> str:
    return f", about {timedelta(seconds=round(seconds_left))} left" if seconds_left else ""
