"""A policy says what to run next. It is a pure function of a study and its records so far."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainmark.plan import auto_repeats, fixed_grid, fleet, search
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.study.config import StudyConfig
from trainmark.study.study import Study


@dataclass(frozen=True)
class Policy:
    """`next_wave` gives runs of `study.specs`, each with its repeat, or none once it is done.

    It sees only the cells that can run here, and by a spec's key the records that settle a run.
    The planner has already found each `batch: max`, and cuts the wave down to the budget.
    It keeps no state, so an invocation that was killed goes on by asking again.
    """

    suits: Callable[[StudyConfig], bool]
    next_wave: Callable[[Study, Mapping[str, Sequence[Record]]], list[RunSpec]]


# A study follows the first that suits it.
POLICIES = [
    Policy(search.suits, search.next_wave),
    Policy(auto_repeats.suits, auto_repeats.next_wave),
    Policy(fixed_grid.suits, fixed_grid.next_wave),
]
# For a study whose devices have `each`, which its settings alone do not show.
FLEET = Policy(fixed_grid.suits, fleet.next_wave)


def policy_for(settings: StudyConfig) -> Policy:
    return next(policy for policy in POLICIES if policy.suits(settings))
