"""The runs of one round on one piece of hardware: in company where they can be, and else alone."""

from functools import partial

from trainmark.launch import company
from trainmark.launch.attempt import AGAIN_ALONE, OUT_OF_TIME, STOPPED, attempt, filed, requeue
from trainmark.launch.filing import record_of
from trainmark.launch.node import Outcome
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm


def run_round(tickets: list[Ticket], threads: int) -> dict[str, int]:
    """By name, each run's exit status."""
    checkpoints = [ticket.run.checkpoints() for ticket in tickets]
    statuses = _in_companies(tickets, threads)
    left = [t for t in tickets if statuses.get(t.name, AGAIN_ALONE) in (AGAIN_ALONE, OUT_OF_TIME)]
    if OUT_OF_TIME in statuses.values() and (allocation := slurm.allocation()):
        saved = checkpoints != [ticket.run.checkpoints() for ticket in tickets]
        if not (obstacle := requeue(tickets[0], allocation, saved or 0 in statuses.values())):
            return {tickets[0].name: STOPPED}
        outcome = Outcome("timeout", f"It reached the job's time limit. {obstacle}")
        return {ticket.name: filed(ticket, record_of(ticket, outcome, None)) for ticket in left}
    for ticket in left:
        if STOPPED not in statuses.values():
            statuses[ticket.name] = attempt(ticket, threads)
    return statuses


def _in_companies(tickets: list[Ticket], threads: int) -> dict[str, int]:
    """As many at a time as there is room for."""
    statuses: dict[str, int] = {}
    waiting = [ticket for ticket in tickets if company.can_take_turns(ticket)]
    while len(group := company.that_fit(waiting)) > 1:
        endings = company.take_turns(
            group, partial(attempt, threads=threads, others=len(group) - 1)
        )
        # One that a signal reached before its worker had started has died of it.
        statuses |= {t.name: STOPPED if n < 0 else n for t, n in zip(group, endings, strict=True)}
        if {STOPPED, OUT_OF_TIME} & set(statuses.values()):
            break
        waiting = [ticket for ticket in waiting if ticket.name not in statuses]
    return statuses
