"""`trainmark run`: the workflow, with its progress shown in place of Snakemake's output.

Snakemake runs in this very process, so that signals and exit statuses are its own.
"""

import os
import re
import shlex
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import TextIO

from snakemake import cli as snakemake

from trainmark import events
from trainmark.records.record import UNFINISHED
from trainmark.spec.errors import counted
from trainmark.spec.secrets import may_be_printed
from trainmark.study.arguments import split_config
from trainmark.workflow.display import Display, Tally
from trainmark.workflow.script import plain_failure
from trainmark.workflow.starter import snakemake_command

VERBOSE = "--verbose"
LOGS = Path(".snakemake/log")
# Snakemake's options whose purpose is what Snakemake prints.
_ASK_FOR_OUTPUT = (
    *("dryrun", "touch", "lint", "print_compilation", "containerize", "generate_unit_tests"),
    *("dag", "rulegraph", "filegraph", "d3dag", "summary", "detailed_summary", "archive"),
    *("report", "reporter", "unlock", "delete_all_output", "delete_temp_output", "verbose"),
    *("debug", "debug_dag", "printshellcmds", "show_failed_logs", "logger"),
)
_ERROR = re.compile(r"^(Traceback|\w*(Error|Exception)\b)")
_MOST_ERROR_LINES = 20


def run_workflow(arguments: Sequence[str]) -> int:
    """Returns the exit status. A second --verbose is Snakemake's own."""
    words = list(arguments)
    if verbose := VERBOSE in words:
        words.remove(VERBOSE)
    command = snakemake_command(words)
    given = snakemake.get_argument_parser().parse_args(command[3:])
    if verbose or asks_for_output(given):
        os.execv(command[0], command)
    return _run_quietly(command[3:], Path(given.directory or "."), words)


def asks_for_output(given: Namespace) -> bool:
    """So does a target such as `figures`, which has no runs to count."""
    chosen = (name for name, value in vars(given).items() if value)
    return bool(set(given.targets or ()) - {"all"}) or any(
        name in _ASK_FOR_OUTPUT or name.startswith(("list_", "cleanup_")) for name in chosen
    )


def as_typed(answer: str, words: Sequence[str]) -> str:
    """The command that an answer offers gains the user's own arguments, which no job knows.

    It adds runs to those that are there, so it must not ask to measure them again.
    """
    # `make run` starts a trainmark that is not on the user's PATH.
    started = Path(sys.argv[0])
    is_relative = started.name == "trainmark" and not started.is_absolute()
    program = sys.argv[0] if is_relative else "trainmark"

    def completed(offer: re.Match[str]) -> str:
        files, pairs, others = split_config(words)
        offered = shlex.split(offer[1])
        replaced = {"remeasure", *(pair.partition("=")[0] for pair in offered)} - {"studies"}
        kept = [pair for pair in pairs if pair.partition("=")[0] not in replaced]
        own = [*takewhile("--".__ne__, others), *(["--configfile", *files] if files else [])]
        if not may_be_printed([*own, *kept]):
            return f"the same command, with --config {offer[1]}"
        return shlex.join([program, "run", *own, "--config", *kept, *offered])

    return re.sub(r"(?<=: )trainmark run --config ('?run=.*)", completed, answer)


def _run_quietly(arguments: list[str], workdir: Path, typed: Sequence[str]) -> int:
    log = (workdir / LOGS / f"{datetime.now():%Y-%m-%dT%H%M%S.%f}.trainmark.log").absolute()
    os.environ[events.FILE_VARIABLE] = str(followed := log.with_suffix(".events"))
    os.environ[events.WIDTH_VARIABLE] = str(shutil.get_terminal_size()[0] * sys.stdout.isatty())
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    with plain_failure(), _output_into(log) as terminal:
        followed.touch()
        display = Display(terminal, events.Reader(followed))
        with display.showing():
            status = _exit_status(arguments)
    tally = display.tally
    if not tally.answers and not status:  # a profile has asked for something else, like a dry run
        print(log.read_text(errors="replace"), end="")
    print(as_typed("".join(tally.answers), typed), end="", flush=True)
    if status:
        print(*_explanation(log, tally), sep="\n", file=sys.stderr)
    return status


def _interrupt(*_: object) -> None:
    what = "A run that is under way saves a checkpoint first; Ctrl-C again kills it."
    events.append(events.Stopping(f"Stopping. {what}"))
    raise KeyboardInterrupt


@contextmanager
def _output_into(path: Path) -> Iterator[TextIO]:
    """Send all output of this process and its children there, and yield the real stderr.

    It is a file and not a pipe, so that a run can still write after Snakemake has been killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        _flush()
        saved = {number: os.dup(number) for number in (1, 2)}
        try:
            for number in saved:
                os.dup2(log.fileno(), number)
            encoding = sys.stderr.encoding
            yield os.fdopen(saved[2], "w", encoding=encoding, errors="replace", closefd=False)
        finally:
            _flush()
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _exit_status(arguments: list[str]) -> int:
    try:
        snakemake.main(arguments)
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise  # it is the message for a mistake
        return ending.code or 0
    return 0


def _explanation(log: Path, tally: Tally) -> list[str]:
    total = counted(tally.total, "run")
    failed = sum(status in UNFINISHED for status in tally.ended.values())
    if tally.is_stopping:
        done = len(tally.ended) - failed
        return [f"Stopped after {done} of {total}. Run the same command to go on."]
    cause = [] if failed or tally.names_a_cause else first_error(log)
    what = f"{failed} of {total} failed" if failed else "The workflow failed"
    return [
        *cause,
        f"{what}. Correct the cause above and run the same command again; finished runs are kept.",
        f"Snakemake's output: {log}",
    ]


def first_error(log: Path) -> list[str]:
    """One that no job foresaw, or else the last lines. A traceback's cause comes last."""
    lines = list(filter(str.strip, log.read_text(errors="replace").splitlines()))
    start = next((n for n, line in enumerate(lines) if _ERROR.match(line)), None)
    if start is None:
        return lines[-_MOST_ERROR_LINES:]
    if not lines[start].startswith("Traceback"):
        return lines[start : start + _MOST_ERROR_LINES]
    unindented = (n for n in range(start + 1, len(lines)) if not lines[n].startswith(" "))
    return lines[start : next(unindented, len(lines)) + 1][-_MOST_ERROR_LINES:]
