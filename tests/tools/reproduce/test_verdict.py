"""What is said of an original and its reproduction, from made-up records."""

import runpy
from dataclasses import replace

import pytest
from support.records import make_entry, make_runs, make_study, make_untimed

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise
from trainmark.paths import ASSETS
from trainmark.records.record import History, Machine
from trainmark.tools.reproduce.verdict import check
from trainmark.tools.reproduce.view import page_html, terminal_lines

ANOTHER_CPU = Machine("Other <b>CPU", "Other CPU", "node2", 8, {"keras": "3.17.0"})


@pytest.fixture
def compared(tmp_path):
    def compare(theirs, ours, unrun=(), devices=None, run_failed=False):
        folders = make_study(tmp_path / "a", theirs), make_study(tmp_path / "b", ours, unrun)
        summaries = (summarise(load_results(folder)) for folder in folders)
        return check(*summaries, devices or {}, [], run_failed)

    return compare


def with_losses(records, *factors):
    return [
        replace(r, history=replace(r.history, loss=[factor * loss for loss in r.history.loss]))
        for r, factor in zip(records, factors, strict=True)
    ]


def test_on_the_same_cpu_a_loss_that_is_one_percent_off_is_named(compared):
    found = compared(with_losses(make_runs([9, 9]), 1, 1.01), make_runs([9, 9]))
    assert found.exit_status == 1
    assert terminal_lines(found)[1].startswith("mlp-cpu-b32: differs. In repeat 1, the training")


@pytest.mark.parametrize(
    ("theirs", "ours", "status"),
    [
        ((1.01, 1), (1, 1), 0),
        ((1.1, 1), (1, 1.1), 0),  # as far apart as the seeds are here
        ((1.5, 1), (1, 1.1), 3),  # one run may have gone its own way
        ((1.5, 1), (1, 1.5), 3),  # seeds so far apart show nothing
        ((1.5, 1.52, 1.6), (1, 1.01, 1.06), 1),
        ((1.5,), (1,), 3),  # one run shows no spread
    ],
)
def test_other_hardware_is_allowed_rounding_and_the_spread_of_seeds(compared, theirs, ours, status):
    times = [9] * len(ours)
    here = with_losses(make_runs(times, machine=ANOTHER_CPU), *ours)
    assert compared(with_losses(make_runs(times), *theirs), here).exit_status == status


@pytest.mark.parametrize(("status", "exit_status"), [("diverged", 1), ("failed", 3), ("oom", 3)])
def test_a_cell_that_is_not_ok_here_is_never_a_pass(compared, status, exit_status):
    assert compared(make_runs([9]), [make_untimed(status)]).exit_status == exit_status


@pytest.mark.parametrize(
    ("here_ms", "machine", "verdict", "status"),
    [
        ([10, 10.1, 9.9], {}, "holds", 0),
        ([5, 10, 19], {}, "consistent", 3),
        ([40, 41, 39], {}, "reversed", 1),
        ([16, 16.1, 15.9], {}, "weaker", 1),
        ([16, 16.1, 15.9], {"machine": ANOTHER_CPU}, "holds", 0),
        ([20, 20.2, 19.8], {"machine": ANOTHER_CPU}, "weaker", 1),
        ([8, 25, 50], {}, "too noisy", 3),
    ],
)
def test_a_lead_of_two_is_judged(compared, here_ms, machine, verdict, status):
    theirs = make_runs([20] * 3) + make_runs([10, 10.1, 9.9], jit=True)
    found = compared(
        theirs, make_runs([20] * 3, **machine) + make_runs(here_ms, jit=True, **machine)
    )
    assert ([claim.verdict for claim in found.claims], found.exit_status) == ([verdict], status)


def test_a_tie_in_the_original_is_no_claim(compared):
    theirs = make_runs([10, 12, 11]) + make_runs([12, 9, 10], jit=True)
    found = compared(theirs, make_runs([10] * 3) + make_runs([30] * 3, jit=True))
    assert (found.claims, found.exit_status) == ([], 0)


def test_a_gpus_lead_is_not_checked_without_a_gpu(compared):
    theirs = make_runs([20] * 3) + make_runs([2] * 3, device="gpu")
    absent = make_entry("skipped", "No GPU.", device="gpu")
    found = compared(theirs, make_runs([20] * 3), [absent])
    assert (found.claims[0].verdict, found.exit_status) == ("not checked", 3)


def test_a_cpu_in_a_gpus_place_checks_its_losses_and_not_its_lead(compared):
    theirs = make_runs([20] * 3) + make_runs([2] * 3, device="gpu")
    ours = make_runs([20] * 3) + make_runs([21] * 3, device="cpu-for-gpu")
    found = compared(theirs, ours, devices={"gpu": "cpu-for-gpu"})
    assert [cell.agreement.verdict for cell in found.cells] == ["agrees", "agrees"]
    assert [claim.verdict for claim in found.claims] == ["not checked"]


def test_the_page_says_what_differed_as_text(compared):
    page = page_html(compared(make_runs([9]), make_runs([9], machine=ANOTHER_CPU)), "report.html")
    assert "keras: 3.16.0 -&gt; 3.17.0" in page
    assert "Test CPU -&gt; Other &lt;b&gt;CPU" in page


NO_LOSSES = {"history": History(), "fingerprint": None}


def test_with_no_losses_and_no_lead_nothing_is_compared(compared):
    found = compared(make_runs([2, 2], **NO_LOSSES), make_runs([40, 40], **NO_LOSSES))
    said = " ".join(terminal_lines(found))
    assert (found.exit_status, "nothing to compare" in said, "agree" in said) == (3, True, False)


def test_with_no_losses_a_lead_that_holds_is_all_that_is_confirmed(compared):
    runs = make_runs([20] * 3, **NO_LOSSES) + make_runs([10, 10.1, 9.9], jit=True, **NO_LOSSES)
    found = compared(runs, runs)
    said = " ".join(terminal_lines(found))
    assert (found.exit_status, "leads in speed hold" in said, "agree" in said) == (0, True, False)


def test_stored_runs_do_not_hide_that_this_one_failed(compared):
    found = compared(make_runs([9]), make_runs([9]), run_failed=True)
    assert (found.exit_status, terminal_lines(found)[0][:19]) == (3, "The run here failed")


@pytest.mark.parametrize(("status", "exit_status"), [("diverged", 1), ("failed", 3)])
def test_one_good_repeat_does_not_stand_for_a_bad_one(compared, status, exit_status):
    ours = [*make_runs([9]), make_untimed(status, repeat=1)]
    assert compared(make_runs([9, 9]), ours).exit_status == exit_status


def test_a_shorter_run_does_not_confirm_a_longer_one(compared):
    [whole] = make_runs([9])
    first = History(**{name: column[:1] for name, column in vars(whole.history).items()})
    assert compared([whole], [replace(whole, history=first)]).exit_status == 3


def test_noise_in_twelve_cells_neither_contradicts_a_study_nor_confirms_a_lost_lead():
    rates = runpy.run_path(str(ASSETS / "benchmarks/reproduce.py"))["rates"]
    assert rates(12, tries=20)["contradicted"] <= 0.05
    assert rates(12, tries=20, lead_here=1.0)["a lead holds"] <= 0.05
    assert rates(12, tries=2, loss_here=2.0)["contradicted"] == 1
