"""Snakemake runs in this very process, so that signals and exit statuses are its own."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import chdir
from datetime import datetime
from pathlib import Path

from snakemake import cli as snakemake

from trainmark.launch.ticket import Ticket
from trainmark.machine.locks import host_lock
from trainmark.records.record import UNFINISHED
from trainmark.spec.errors import counted
from trainmark.workflow.invocation import Invocation
from trainmark.workflow.quiet.display import Display
from trainmark.workflow.quiet.log import Log, output_into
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


def run_workflow(arguments: Sequence[str]) -> int:
    """Returns the exit status. A second --verbose is Snakemake's own."""
    words = list(arguments)
    if verbose := VERBOSE in words:
        words.remove(VERBOSE)
    command = snakemake_command(words)
    given = snakemake.get_argument_parser().parse_args(command[3:])
    if verbose or asks_for_output(given):
        os.execv(command[0], command)
    return _run_quietly(command[3:], Path(given.directory or "."))


def asks_for_output(given: Namespace) -> bool:
    """So does a target such as `figures`, which has no runs to count."""
    chosen = (name for name, value in vars(given).items() if value)
    return bool(set(given.targets or ()) - {"all"}) or any(
        name in _ASK_FOR_OUTPUT or name.startswith(("list_", "cleanup_")) for name in chosen
    )


def _run_quietly(arguments: list[str], workdir: Path) -> int:
    name = f"{datetime.now():%Y-%m-%dT%H%M%S.%f}.trainmark.log"
    log, begun = Log((workdir / LOGS / name).absolute()), list[Invocation]()
    Invocation.on_begin = begun.append

    def tickets() -> list[Ticket]:
        return list(begun[0].queue.tickets.values()) if begun else []

    workdir = workdir.absolute()
    with plain_failure(), output_into(log.path) as terminal:
        display = Display(terminal, log, tickets)
        with display.showing():
            status = _exit_status(arguments)
    if not begun and not status:  # a profile has asked for something else, such as a dry run
        print(log.path.read_text(errors="replace"), end="")
    with plain_failure(), chdir(workdir):
        for invocation in begun:
            with host_lock(exclusive=False):
                from trainmark.report.outputs import print_answer

                for folder in invocation.studies:
                    print_answer(folder)
    if status:
        print(*_explanation(log, display), sep="\n", file=sys.stderr)
    return status


def _exit_status(arguments: list[str]) -> int:
    try:
        snakemake.main(arguments)
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise  # it is the message for a mistake
        return ending.code or 0
    return 0


def _explanation(log: Log, display: Display) -> list[str]:
    ended, total = display.tally.ended.values(), display.tally.total
    failed = sum(record.status in UNFINISHED for record in ended)
    if log.stopping:
        done = len(ended) - failed
        return [f"Stopped after {done} of {counted(total, 'run')}. Run the same command to go on."]
    cause = [] if failed or log.names_a_cause else log.first_error()
    what = f"{failed} of {counted(total, 'run')} failed" if failed else "The workflow failed"
    return [
        *cause,
        f"{what}. Correct the cause above and run the same command again; finished runs are kept.",
        f"Snakemake's output: {log.path}",
    ]
