"""What `trainmark run` prints in place of Snakemake's output."""

import io
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from snakemake.cli import get_argument_parser
from support.records import add_records, make_record, make_runs, make_study, make_untimed
from support.workflows import Workdir, eventually

from trainmark.launch.filing import note_launch
from trainmark.launch.ticket import Ticket
from trainmark.records.record import Launch
from trainmark.report.outputs import print_answer
from trainmark.spec.job import Job
from trainmark.spec.paths import StudyFolder
from trainmark.workflow.quiet.command import asks_for_output
from trainmark.workflow.quiet.display import Display
from trainmark.workflow.quiet.log import Log
from trainmark.workflow.quiet.tally import Tally


def ticket_of(record, root, supersedes=()):
    run_dir = root / ".work" / f"{record.spec.key}-{record.spec.repeat}"
    job = Job(record.spec, data_dir="", run_dir=str(run_dir))
    return Ticket(job=job, study_dir=str(root), invocation="first", supersedes=list(supersedes))


def log_of(path, text):
    path.write_text(text)
    return Log(path)


def test_runs_that_are_alive_together_and_later_waves_are_counted(tmp_path):
    records, now = make_runs([1, 1, 1, 1]), [0.0]
    tickets, tally = [ticket_of(r, tmp_path) for r in records], Tally(lambda: now[0])
    for ticket in tickets[:2]:
        note_launch(ticket, Launch(invocation="first"))
    note_launch(tickets[2], Launch(invocation="a killed one"))
    tally.update(tickets[:3])
    assert (tally.alive, tally.total, tally.seconds_left) == (tickets[:2], 3, None)

    now[0] = 20
    add_records(StudyFolder(tmp_path), records[:2])
    assert len(tally.update(tickets[:3])) == 2
    assert (tally.alive, tally.seconds_left) == ([], 10)
    assert (tally.update(tickets), tally.total, tally.seconds_left) == ([], 4, 20)


def test_the_first_run_of_a_round_to_end_tells_the_pace_of_the_whole_round(tmp_path):
    records, now = make_runs([1] * 6), [0.0]
    tickets, tally = [ticket_of(r, tmp_path) for r in records], Tally(lambda: now[0])
    for ticket in tickets[:3]:
        note_launch(ticket, Launch(invocation="first"))
    tally.update(tickets)
    now[0] = 30
    add_records(StudyFolder(tmp_path), records[:1])
    tally.update(tickets)
    assert tally.seconds_left == 30


def test_what_earlier_invocations_stored_does_not_end_a_run(tmp_path):
    old, killed = make_record(), make_untimed("failed", launch=Launch(invocation="earlier"))
    add_records(StudyFolder(tmp_path), [old, killed])
    assert Tally().update([ticket_of(old, tmp_path, supersedes=[old.id])]) == []


def test_six_runs_with_many_warnings_take_at_most_40_lines(tmp_path, capsys):
    records = [
        replace(make_record(network=f"net{n}"), warnings=[f"Trouble {n}.{k}." for k in range(9)])
        for n in range(6)
    ]
    folder = make_study(tmp_path, records, target_accuracy=0.5, repeats=3)
    log = log_of(tmp_path / "log", "Building DAG\nRuntime: host.\n" + "localrule train:\n" * 99)
    terminal = io.StringIO()
    Display(terminal, log, lambda: [ticket_of(r, tmp_path) for r in records]).tell_news()
    print_answer(folder)
    progress, ending = terminal.getvalue().splitlines(), capsys.readouterr().out
    assert [line[:5] for line in progress] == ["Runti", *(f"[{n}/6]" for n in range(1, 7))]
    assert len(progress) + ending.count("\n") <= 40
    assert ending.index("best throughput") < ending.index("Step (ms)") < ending.index("more warn")


def test_a_terminal_gets_a_display_and_a_line_only_for_what_went_wrong(tmp_path, monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    records = [make_record(), make_untimed("oom", "Too [/big].", batch=64), make_record(batch=8)]
    tickets, terminal = [ticket_of(r, tmp_path) for r in records], io.StringIO()
    terminal.isatty = lambda: True
    add_records(StudyFolder(tmp_path), records[:2])
    note_launch(tickets[2], Launch(invocation="first"))
    with Display(terminal, log_of(tmp_path / "log", ""), lambda: tickets).showing():
        eventually(lambda: "b8 repeat 0" in terminal.getvalue(), patience_s=30)
    shown = terminal.getvalue()
    assert ("2 of 3 runs done" in shown, "oom. Too [/big]." in shown) == (True, True)
    assert "b32" not in shown


def test_a_line_is_passed_on_once_and_only_when_it_is_whole(tmp_path):
    log = log_of(tmp_path / "log", "trainmark: no data.\ntrainmark: no data.\nWaiting for another")
    assert (log.news(), log.names_a_cause) == (["trainmark: no data."], True)
    with log.path.open("a") as stream:
        stream.write(" job.\n")
    assert log.news() == ["Waiting for another job."]


def test_an_unforeseen_error_is_shown_by_its_cause(tmp_path):
    traceback = "Traceback (most recent call last):\n" + "  File x\n" * 50 + "KeyError: 'x'\n"
    shown = log_of(tmp_path / "log", f"noise\n{traceback}" + "more noise\n" * 50).first_error()
    assert (len(shown), shown[-1]) == (20, "KeyError: 'x'")


def test_only_a_plain_run_hides_snakemakes_output():
    parse = get_argument_parser().parse_args
    plain = ["", "all", "--until study", "-F -k -c1", "--profile profiles/slurm", "--no-hooks"]
    telling = ["-n", "-np", "--dag", "--summary", "--list-rules", "--lint", "--unlock", "figures"]
    assert [words for words in plain + telling if asks_for_output(parse(words.split()))] == telling


def start(here, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "trainmark", "run", *here.command(*arguments)[3:]],
        env=here.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint_and_says_how_to_go_on(tmp_path):
    here = Workdir(tmp_path)
    study = {"grid": {"network": "flaky", "device": "cpu", "batch": 100}, "epochs": 99}
    here.configure(study | {"checkpoint_seconds": 0.1}, networks=here.unreliable_network("dawdle"))
    with start(here) as process:
        eventually(lambda: here.checkpoints() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate()[0]
    assert (process.returncode, here.records()) == (1, []), output
    assert output.endswith("Stopped after 0 of 1 run. Run the same command to go on.\n")
    assert here.checkpoints()
    assert not here.processes("trainmark")


@pytest.mark.slow
def test_a_failed_run_is_named_with_its_cause_and_what_to_do(tmp_path):
    here = Workdir(tmp_path)
    grid = {"network": "flaky", "device": "cpu", "batch": 100}
    here.configure({"grid": grid}, networks=here.unreliable_network("crash"))
    with start(here) as process:
        lines = process.communicate()[0].splitlines()
    assert process.returncode == 1
    assert lines[1].startswith("[1/1] tiny: flaky-cpu-b100 repeat 0: failed.")
    assert "SIGABRT" in lines[1]
    assert lines[-2].startswith("1 of 1 run failed. Correct the cause above")
    assert len(lines) < 20
    [log] = tmp_path.glob(".snakemake/log/*.trainmark.log")
    assert (lines[-1].endswith(str(log)), "Error in rule train" in log.read_text()) == (True, True)
