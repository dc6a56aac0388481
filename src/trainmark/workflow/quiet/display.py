"""One live display on a terminal, and a line for each run anywhere else."""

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

from trainmark.launch.ticket import Ticket
from trainmark.records.record import Record
from trainmark.workflow.quiet.log import Log
from trainmark.workflow.quiet.tally import Tally, own_estimate

_PAUSE_S = 1.0
# The display shares the machine with timed runs, so it slows down where looking costs more.
_MOST_CPU_SHARE = 0.005
_MOST_ALIVE = 4
_ACTIVITIES = {
    None: "Planning",
    "data": "Preparing the data",
    "image": "Preparing the image",
    "train": "Starting a run",
    "train_on_slurm": "Waiting for SLURM",
    "await_job": "Waiting for SLURM",
    "next_wave": "Choosing what to run next",
    "tables": "Drawing the tables and figures",
    "plots": "Drawing the tables and figures",
    "report": "Writing the report",
}


class Display:
    def __init__(self, terminal: TextIO, log: Log, tickets: Callable[[], list[Ticket]]) -> None:
        self.tally = Tally()
        # Notebooks and CI set FORCE_COLOR, which rich would take for a terminal.
        self._console = Console(file=terminal, force_terminal=terminal.isatty(), highlight=False)
        self._log, self._tickets = log, tickets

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
        lines = self._log.news()
        before = len(self.tally.ended)
        for count, (ticket, record) in enumerate(self.tally.update(self._tickets()), before + 1):
            if record.status != "ok" or not self._console.is_interactive:
                lines.append(f"[{count}/{self.tally.total}] {self._ending(ticket, record)}")
        for line in lines:
            self._console.print(Text(line), soft_wrap=True)

    def _ending(self, ticket: Ticket, record: Record) -> str:
        if record.status != "ok":
            return f"{ticket.title}: {record.status}. {record.reason} Log: {ticket.log}"
        return f"{ticket.title}: ok{self._time_left()}"

    def _time_left(self) -> str:
        left_s = self.tally.seconds_left
        return f", about {timedelta(seconds=round(left_s))} left" if left_s else ""

    def picture(self) -> Group:
        tally = self.tally
        lines = [
            ", ".join(filter(None, [f"Training {ticket.title}", own_estimate(ticket)]))
            for ticket in tally.alive[:_MOST_ALIVE]
        ]
        if len(tally.alive) > _MOST_ALIVE:
            lines.append(f"and {len(tally.alive) - _MOST_ALIVE} more")
        lines = lines or [_ACTIVITIES.get(self._log.rule, f"Running the rule {self._log.rule}")]
        bar = Table.grid(padding=(0, 1))
        if tally.total:
            done = f"{len(tally.ended)} of {tally.total} runs done{self._time_left()}"
            bar.add_row(ProgressBar(tally.total, len(tally.ended), width=24), done)
        return Group(bar, Text("\n".join(lines), style="dim", no_wrap=True, overflow="ellipsis"))
