"""The answer, its figure and the table; warnings that matter; and what would settle the rest."""

import shlex
from dataclasses import replace

import pytest
from support.records import make_runs, make_study
from typer.testing import CliRunner

from trainmark.analysis.findings import doubts_about
from trainmark.analysis.settling import settling
from trainmark.cli import app
from trainmark.paths import ASSETS, StudyFolder
from trainmark.records.record import Disturbance, Timing
from trainmark.report.outputs import read_summary
from trainmark.report.page import report_html
from trainmark.report.terminal import show_answer
from trainmark.study.arguments import split_config
from trainmark.study.load import load_config, parse_overrides
from trainmark.tools.bench import view
from trainmark.tools.bench.outcome import outcome_of
from trainmark.tools.scripts.study import Variant
from trainmark.workflow.run import as_typed

STEADY = [1, 1.002, 0.998]
BASELINE = {"baseline": {"device": "cpu"}}


def runs(ms, factors=STEADY, **changes):
    return make_runs([ms * factor for factor in factors], **changes)


def drifting(record):
    """By 20%, about the same mean."""
    each = [record.timing.window_s[0] * f for f in (0.91, 0.91, 1, 1, 1.09, 1.09)]
    return replace(record, timing=Timing(window_steps=[10] * 6, window_s=each))


@pytest.fixture
def said(tmp_path, capsys):
    """In the terminal and in the page."""

    def said(records, **manifest):
        summary = read_summary(folder := make_study(tmp_path / "quick", records, **manifest))
        show_answer(summary, folder)
        return capsys.readouterr().out, report_html(summary, [])

    return said


def test_the_answer_comes_before_its_figure_and_the_table(said):
    text, page = said([*runs(10), *runs(5, device="gpu")], **BASELINE)
    answer, figure, table = text.strip().split("\n\n")
    assert answer.startswith("mlp: The best throughput is 6,400")
    gpu, cpu = (line.split() for line in figure.splitlines()[1:])
    assert (gpu[0], cpu[0], len(gpu[-1]) / len(cpu[-1])) == ("gpu", "cpu", 2)
    assert "Step (ms)" in table
    assert "gpu: Test GPU" in page
    assert not any(word in text for word in ("Warning", "cannot tell"))


def test_a_busy_machine_is_said_once_with_its_cells_and_without_its_symptoms(said):
    records = [
        drifting(record)
        for batch, share in ((32, 0.4), (64, 0.5), (128, 0.3))
        for record in runs(10, batch=batch, disturbance=Disturbance(0.05, share))
    ]
    text, page = said(records)
    (warning,) = (line for line in text.splitlines() if "arning" in line)
    assert warning.startswith("Warning: All 3 cells: Other processes used up to 50% of the CPU. ")
    assert page.count('class="warning"') == 1


@pytest.mark.parametrize(("gpu_ms", "count"), [(5, 0), (9.7, 1)])
def test_a_small_disturbance_is_a_warning_only_where_it_could_turn_a_verdict(
    tmp_path, gpu_ms, count
):
    first, *rest = runs(gpu_ms, device="gpu")
    summary = read_summary(make_study(tmp_path, [*runs(10), drifting(first), *rest], **BASELINE))
    assert summary.rows[1].verdict == "faster"
    assert "had not settled" in summary.rows[1].cautions[0].finding
    assert len(doubts_about(summary)) == count


def test_the_shipped_example_has_no_more_than_three_warnings():
    assert len(doubts_about(read_summary(StudyFolder(ASSETS / "examples/quick")))) <= 3


def test_a_meaningless_interval_reads_cannot_tell_with_one_command(said):
    records = [*runs(10, [1, 3]), *runs(5, [3, 1], device="gpu")]
    for output in said(records, repeats=2, **BASELINE):
        assert "17 [cannot tell]" in output
        assert output.count("trainmark run --config run=quick studies.quick.repeats=") == 1
        assert "Warning" not in output


@pytest.mark.parametrize("name", ["quick", "v1.5", "2026"])
def test_the_command_sets_repeats_that_do_settle_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)

    def summary(rounds):
        noise = [1.1, 1 / 1.1, 1] * rounds
        records = [*runs(10, [1] * rounds), *runs(8.5, noise[:rounds], device="gpu")]
        folder = make_study(tmp_path / str(rounds) / name, records, repeats=rounds, **BASELINE)
        return read_summary(folder)

    first = summary(3)
    assert first.rows[1].verdict == "no clear difference"
    _, pairs, _ = split_config(shlex.split(settling(first).command))
    own = f'studies: {{"{name}": {{grid: {{network: mlp, device: cpu, batch: 32}}, epochs: 1}}}}'
    (tmp_path / "own.yaml").write_text(own)
    config = load_config([tmp_path / "own.yaml"], parse_overrides(pairs))
    assert config.run == [name]
    settled = summary(config.studies[name].repeats)
    assert (settled.rows[1].verdict, settling(settled)) == ("faster", None)


def test_the_offered_command_keeps_the_users_arguments_but_no_secret():
    offer = "To settle it: trainmark run --config run=a studies.a.repeats=9\n"
    typed = shlex.split("--configfile 'my.yaml' -c2 -C run=[a,b] remeasure=true 'results=x y'")
    assert as_typed(offer, typed) == (
        "To settle it: trainmark run -c2 --configfile my.yaml "
        "--config 'results=x y' run=a studies.a.repeats=9\n"
    )
    secret = ["--config", "networks.n.command=python t.py --token Made4Up0123456789"]
    assert "Made4Up" not in as_typed(offer, secret)


def test_bench_says_that_it_cannot_tell_and_offers_its_own_command(tmp_path):
    records = [*runs(10, [1, 3], network="command-1"), *runs(5, [3, 1], network="command-2")]
    labels = {"command-1": "old", "command-2": "new"}
    folder = make_study(tmp_path, records, labels=labels, baseline={"network": "command-1"})
    found = outcome_of(read_summary(folder), [Variant("old", "old"), Variant("new", "new")], 5)
    text = view.as_text(found, folder, ["bench", "a 1", "b", "--repeats", "2", "--into=x"])
    assert text.startswith("`new` may be faster or slower (the runs cannot tell)")
    assert text.endswith(f"trainmark bench 'a 1' b --into {tmp_path} --repeats 50")
    assert view.as_markdown(found, folder).startswith("**`new` may be faster")


def test_compare_opens_with_its_verdict_and_warns_once(tmp_path):
    busy = Disturbance(other_cpu_share=0.5)
    for side in ("old", "new"):
        records = [r for batch in (32, 64) for r in runs(10, [1, 3], batch=batch, disturbance=busy)]
        make_study(tmp_path / side / "quick", records)
    folders = [str(tmp_path / side / "quick") for side in ("old", "new")]
    text = CliRunner().invoke(app, ["compare", *folders]).stdout
    assert text.startswith("Too noisy to tell for 2 of 2 cells.")
    assert (text.count("Other processes"), text.count("  cannot tell  ")) == (1, 2)
    assert f"trainmark run --config run=quick results={tmp_path}/new studies.quick.repeats=" in text
