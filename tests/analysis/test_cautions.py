import pytest
from support.records import make_imported, make_record, make_runs, make_study, make_untimed
from support.tables import summary_rows

from trainmark.records.record import Disturbance, Evidence, Machine, Timing


def cautions(tmp_path, records, **manifest):
    (row,) = summary_rows(make_study(tmp_path, records, **manifest)).values()
    return row.cautions


def windows(*seconds):
    return Timing(window_steps=[10] * len(seconds), window_s=list(seconds))


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        (
            {"disturbance": Disturbance(steal_share=0.2)},
            "stole up to 20% of the CPU time in 1 of 3",
        ),
        ({"disturbance": Disturbance(other_cpu_share=0.5)}, "Other processes used up to 50%"),
        ({"disturbance": Disturbance(other_gpu_processes=1)}, "Other processes held the GPU"),
        ({"disturbance": Disturbance(throttling=["power cap"])}, "throttled (power cap)"),
        ({"timing": windows(0.12, 0.12, 0.1, 0.1, 0.08, 0.08)}, "had not settled in 1 of 3 runs"),
        ({"timing": windows(0.08, 0.08, 0.1, 0.1, 0.12, 0.12)}, "moved by up to 50%"),
        ({"timing": windows(0.05, 0.05, 0.3, 0.05, 0.05)}, "mean was 2.00 times the median"),
        ({"timing": Timing(None, None, None, [10], [0.1], [], [5])}, "stopped and continued"),
        ({"timing": windows(1e-300)}, "step time is impossible"),
        ({"evidence": Evidence(input_wait_share=0.3)}, "30% of its time waiting for input"),
        ({"timing": Timing(None, None, None, [10], [0.1], [500])}, "resumed from a checkpoint"),
        (
            {"machine": Machine("Test CPU", "Test CPU", "node1", 2, {"keras": "3.17.0"})},
            "different software: keras 3.16.0 and 3.17.0.",
        ),
    ],
)
def test_each_disturbance_brings_one_warning_that_says_what_to_do(tmp_path, changes, finding):
    (caution,) = cautions(tmp_path, [*make_runs([10, 10]), make_record(repeat=2, **changes)])
    assert finding in caution.finding
    assert caution.advice


def test_a_quiet_cell_with_scattered_windows_has_no_warning(tmp_path):
    scattered = windows(0.1, 0.13, 0.13, 0.1, 0.1, 0.1, 0.13, 0.1, 0.1)
    quiet = Disturbance(0.001, 0.01, 0, [])
    assert cautions(tmp_path, make_runs([10] * 3, disturbance=quiet, timing=scattered)) == []


def test_a_wide_interval_says_how_many_repeats_would_do(tmp_path):
    (caution,) = cautions(tmp_path, make_runs([10, 11, 12]))
    assert caution.finding == "Its step time is uncertain by 25%; about 16 repeats would reach 5%."


def test_a_very_wide_interval_is_given_as_a_plain_factor(tmp_path):
    (caution,) = cautions(tmp_path, make_runs([10, 25]))
    assert "uncertain by a factor of 340; " in caution.finding


def test_runs_that_failed_or_are_missing_are_not_dropped_silently(tmp_path):
    records = [make_record(), make_untimed("oom", "The host ran out.", repeat=1)]
    assert [caution.finding for caution in cautions(tmp_path, records, repeats=3)] == [
        "1 of 2 runs ended as oom. The host ran out.",
        "Only 2 of 3 repeats have run.",
    ]


def test_the_workers_warnings_are_passed_on_once(tmp_path):
    found = cautions(tmp_path, make_runs([10, 10], warnings=["Replicas share masks."]))
    assert list(map(str, found)) == ["Replicas share masks."]


def test_an_imported_run_is_marked_as_without_evidence(tmp_path):
    (caution,) = cautions(tmp_path, [make_imported([2.0, 1.0])], repeats=3)
    assert "no evidence" in caution.finding
