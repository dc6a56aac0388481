"""From made-up runs to the cause, the fixes and the page."""

import json
import random
from dataclasses import replace

import pytest
from support.records import make_record, make_study, make_untimed
from typer.testing import CliRunner

from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.cause import diagnose
from trainmark.cli import app
from trainmark.records.record import Disturbance
from trainmark.records.split import Line, RankSplit, Split, Timeline
from trainmark.report.outputs import read_summary
from trainmark.report.page import report_html
from trainmark.spec.errors import UserError
from trainmark.study.config import Network
from trainmark.study.networks import identified
from trainmark.tools.why import inquiry
from trainmark.tools.why.trials import suggestions
from trainmark.watcher.fixes import EXPERIMENTS, FIXES
from trainmark.watcher.phases import PHASES
from trainmark.watcher.setup import Place, Setup

STEPS = 20
HERE, THERE = Place("<i>train.py", 7, "augment"), Place("train.py", 30, "<module>")


def rank(number=0, lines=(), timeline=None, **seconds):
    """Each phase has one value for all steps, or a list."""
    each = dict.fromkeys(PHASES, 0.0) | {"forward": 1.0} | seconds
    lists = {p: s if isinstance(s, list) else [s] * STEPS for p, s in each.items()}
    return RankSplit(number, lists, list(lines), timeline)


def line(phase, place, seconds, steps=STEPS, syncs=False):
    return Line(phase, place, seconds * steps, steps, syncs)


EVERY_TENTH = [20.0 * (step % 10 == 0) + 0.4 for step in range(STEPS)]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([rank(input=0.1, other=0.1)], ("compute", None, None)),
        ([rank(0, [line("input", HERE, 2)], input=2)], ("input", HERE, None)),
        ([rank(0, [line("other", HERE, 0.1)], other=2)], ("host", None, None)),
        ([rank(0, [line("optimizer", THERE, 1)], optimizer=1)], ("optimizer", THERE, None)),
        (
            [rank(0, [line("other", THERE, 0.4), line("other", HERE, 20, 2)], other=EVERY_TENTH)],
            ("stalls", HERE, None),
        ),
        ([rank(0, other=EVERY_TENTH), rank(1, communication=2, other=0.4)], ("stalls", None, 0)),
        ([rank(0, communication=2), rank(1, communication=2.1)], ("communication", None, None)),
        (
            [rank(0, communication=[0, 2] * 10), rank(1, communication=[2, 0] * 10)],
            ("straggler", None, None),
        ),
        ([rank(0, input=2, communication=0.1), rank(1, input=2)], ("input", None, None)),
        (
            [
                rank(0, [line("forward", THERE, 3)], forward=3, communication=2),
                rank(1, [line("forward", THERE, 3), line("input", HERE, 2)], forward=3, input=2),
            ],
            ("straggler", HERE, 1),
        ),
    ],
)
def test_the_cause_is_what_loses_most(ranks, expected):
    found = diagnose(Split(ranks))
    assert (found.cause, found.where, found.rank) == expected


@pytest.mark.parametrize(("profiled_s", "idle", "cause"), [(3, 0.6, "host"), (7, 0.6, "compute")])
def test_a_gpu_that_idles_without_the_profiler_too_waits_for_its_host(profiled_s, idle, cause):
    timeline = Timeline(profiled_s, device={"idle": idle}, steps=3)
    lines = [line("forward", THERE, 0.6), line("forward", HERE, 0.4, syncs=True)]
    found = diagnose(Split([rank(0, lines, timeline)], Setup(device="cuda")))
    assert (found.cause, found.where) == (cause, HERE if cause == "host" else THERE)


@pytest.mark.parametrize(
    ("setup", "phase", "expected"),
    [
        (Setup(workers=0), "input", {"workers", "cached_batches"}),
        (Setup(workers=0, is_stream=True), "input", set()),
        (Setup(optimizer="AdamW"), "optimizer", {"fused_optimizer"}),
        (Setup(optimizer="LBFGS", cores=4), "optimizer", {"threads"}),
        (Setup(uses_ddp=True, all_reduces=4), "communication", {"no_sync", "no_all_reduce"}),
        (Setup(detects_anomalies=True), "other", {"anomaly_detection"}),
        (Setup(is_compiled=True, has_bfloat16=True, is_float32=False), "forward", set()),
        (
            Setup(device="cuda", workers=8, has_bfloat16=True, lacks_tf32=True, convolves=True),
            "forward",
            {"pin_memory", "tf32", "bfloat16", "compile", "channels_last", "cudnn_benchmark"},
        ),
    ],
)
def test_fixes_are_tried_where_the_split_and_the_hardware_suggest_them(setup, phase, expected):
    shares = dict.fromkeys(PHASES, 0.0) | {phase: 1.0}
    assert set(suggestions((*FIXES, *EXPERIMENTS), setup, shares)) == expected


@pytest.mark.parametrize(
    ("fix", "said"), [("worker", "workers"), ("workers", "needs a number"), ("tf32=1", "no value")]
)
def test_a_mistaken_fix_in_a_config_is_named(tmp_path, fix, said):
    with pytest.raises(UserError, match=said):
        identified("own", Network(command="true", fixes=[fix]), tmp_path)


class MadeUp:
    """In the place of `measure`. Of the fixes, one helps, one does nothing, and two go wrong."""

    def __init__(self):
        self.asked, self.stops_at, self.busy = [], None, 0.0
        setup = Setup(workers=0, optimizer="Adam", has_bfloat16=True, sites={"loader": THERE})
        self.split = Split([rank(0, [line("input", HERE, 2)], input=2, optimizer=0.2)], setup)

    def __call__(self, variants, folder, effort, **settings):
        self.asked.append((folder.root, [variant.fixes for variant in variants]))
        gains = {"workers=4": 2, "cached_batches": 2.5, "bfloat16": 1.2}
        records, labels, noise = [], {}, random.Random(0)
        for number, variant in enumerate(variants, 1):
            labels[network := f"command-{number}"] = variant.name
            for repeat in range(effort.repeats or 5):
                step_ms = 50 * noise.lognormvariate(0, 0.01) / gains.get("".join(variant.fixes), 1)
                record = make_record(step_ms, repeat, network=network, split=self.split)
                record = replace(record, disturbance=Disturbance(other_cpu_share=self.busy))
                if variant.fixes == ("compile",):
                    record = make_untimed("oom", repeat=repeat, network=network)
                records.append(record)
        baseline = {"network": "command-1"} if len(variants) > 1 else {}
        make_study(folder.root, records, labels=labels, baseline=baseline, resolution=0.03)
        if folder.root.name == self.stops_at:
            raise UserError("the runs did not finish.")
        summary = read_summary(folder)
        verdicts = {"bfloat16": "disagrees"}
        rows = [
            replace(row, audit=Audit(verdicts.get(labels[row.of.cell.network], "agrees"), "So."))
            for row in summary.rows
        ]
        return replace(summary, rows=rows)


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inquiry, "measure", runs := MadeUp())
    return runs


def why(*arguments):
    return CliRunner().invoke(app, ["why", "python train.py", *arguments])


def test_only_a_gain_that_computes_the_same_is_recommended_and_it_is_timed_again(made_up):
    found = json.loads(why("--json").stdout)
    assert (found["cause"], found["where"]["line"]) == ("input", 7)
    (fix,) = found["fixes"]
    assert fix["change"] == "train.py, line 30: pass `num_workers=4` to `DataLoader`."
    assert fix["speedup_low"] < 2 < fix["speedup_high"]
    rejected = {each["name"]: each for each in found["rejected"]}
    assert list(rejected) == ["bfloat16", "fused_optimizer", "compile"]
    assert rejected["bfloat16"]["reason"] == "It computes something else."
    assert rejected["bfloat16"]["change"].endswith("It lowers precision.")
    assert (rejected["compile"]["status"], rejected["compile"]["speedup"]) == ("oom", None)
    assert [each["name"] for each in found["ceilings"]] == ["cached_batches"]
    assert made_up.asked[-1][1] == [(), ("workers=4",)]
    assert found["together"]["minutes_saved_per_hour"] == pytest.approx(30, abs=1)


def test_a_cause_that_was_found_on_a_busy_machine_is_doubted_at_once(made_up):
    assert "may be wrong" not in why("--no-fixes").stdout
    made_up.busy = 0.6
    doubt = why("--no-fixes").stdout.splitlines()[2]
    assert doubt.startswith("This cause may be wrong. Other processes used up to 60% of the CPU.")


def test_the_answer_fits_a_screen_and_names_stay_text_in_the_page(made_up, tmp_path):
    said = why("--into", "out").stdout
    assert len(said.splitlines()) <= 24
    answer, figure, *_ = said.split("\n\n")
    assert answer.startswith("Cause: input.")
    assert answer.endswith("That saves 30 minutes of each hour.")
    assert figure.startswith("A step takes")
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<img") == 2
    assert "&lt;i&gt;train.py" in page
    assert "<i>" not in page + why("--markdown").stdout


def test_a_study_s_report_gives_the_split_of_each_cell(tmp_path):
    folder = make_study(tmp_path, [make_record(split=Split([rank(backward=3)]))])
    assert "forward 25%, backward 75%" in report_html(read_summary(folder), [])


def test_the_same_command_goes_on_after_an_interruption_and_then_starts_afresh(made_up):
    made_up.stops_at = "fixes"
    stopped = why()
    assert stopped.exit_code == 2
    assert "Cause: input" in stopped.stderr
    assert "the same command goes on" in stopped.stderr
    made_up.stops_at = None
    assert why("--no-fixes").exit_code == why("--no-fixes").exit_code == 0
    first, _, resumed, fresh = (folder.parent for folder, _ in made_up.asked)
    assert first == resumed != fresh


def test_a_folder_that_holds_something_else_is_refused(made_up, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "is not empty" in why("--into", ".").stderr
    assert not made_up.asked
