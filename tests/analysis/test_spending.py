from datetime import UTC, datetime, timedelta

import pytest
from support.records import make_record

from trainmark.analysis.spending import Pace, spent_s
from trainmark.records.record import Launch, Timing


def run(start, end, trained_s=1.0, invocation="first", resumed=(), **axes):
    times = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=s) for s in (start, end))
    started_at, ended_at = (time.isoformat() for time in times)
    timing = Timing(window_steps=[1], window_s=[trained_s], resumed_at_steps=list(resumed))
    launch = Launch(invocation=invocation)
    return make_record(
        started_at=started_at, ended_at=ended_at, timing=timing, launch=launch, **axes
    )


@pytest.mark.parametrize(
    ("records", "seconds"),
    [
        pytest.param([run(0, 30), run(1, 31)], 31, id="runs that take turns count once"),
        pytest.param([run(0, 30), run(33, 60)], 60, id="starting the next counts"),
        pytest.param([run(0, 30), run(500, 530)], 60, id="a queue does not"),
        pytest.param([run(0, 30), run(33, 63, invocation="second")], 60, id="nor a restart"),
        pytest.param([run(0, 9000, 100, resumed=[5])], 105, id="nor a resumed run's down time"),
    ],
)
def test_the_time_spent(records, seconds):
    assert spent_s(records) == seconds


def test_a_cell_that_took_turns_is_expected_to_take_its_own_share():
    short, long = run(0, 60, 10, batch=8), run(0, 60, 40, batch=16)
    pace = Pace([short, long])
    assert [pace.seconds([record.spec]) for record in (short, long)] == [15, 45]
