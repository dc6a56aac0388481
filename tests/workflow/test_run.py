"""What `trainmark run` prints in place of Snakemake's output."""

import io
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from snakemake.cli import get_argument_parser
from support.records import make_record, make_study
from support.workflows import Workdir, eventually

from trainmark import events
from trainmark.events import Ended, Failure, Notice, Planned, Progressed, Reader, Started
from trainmark.report.outputs import read_summary
from trainmark.report.terminal import show_answer
from trainmark.workflow.display import Display, Tally
from trainmark.workflow.run import asks_for_output, first_error


def started(run):
    return Started(str(run), f"run {run}", "its.log")


def ended(run, status="ok", reason=""):
    return Ended(str(run), f"run {run}", "its.log", status, reason)


def tell(tally, *told):
    for event in told:
        tally.add(event)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    (path := tmp_path / "events").touch()
    monkeypatch.setenv(events.FILE_VARIABLE, str(path))
    return Reader(path)


def test_runs_that_are_alive_together_and_later_waves_are_counted():
    now = [0.0]
    tell(tally := Tally(lambda: now[0]), Planned(3), started(0), started(1))
    assert (len(tally.alive), tally.total, tally.seconds_left) == (2, 3, None)
    now[0] = 20
    tell(tally, ended(0), ended(1))
    assert (tally.alive, tally.seconds_left) == ({}, 10)
    tell(tally, Planned(1))
    assert (tally.total, tally.seconds_left) == (4, 20)


def test_the_first_run_of_a_round_to_end_tells_the_pace_of_the_whole_round():
    now = [0.0]
    tell(tally := Tally(lambda: now[0]), Planned(6), *map(started, range(3)))
    now[0] = 30
    tell(tally, ended(0))
    assert tally.seconds_left == 30


def test_six_runs_with_many_warnings_take_at_most_40_lines(tmp_path, capsys, reader):
    records = [
        replace(make_record(network=f"net{n}"), warnings=[f"Trouble {k}{n}." for k in "abcdefghi"])
        for n in range(6)
    ]
    folder = make_study(tmp_path, records, target_accuracy=0.5, repeats=3)
    for event in [Notice("Runtime: host."), Planned(6), *map(started, range(6))]:
        events.append(event)
    for run in [*range(6), 5]:
        events.append(ended(run))
    Display(terminal := io.StringIO(), reader).tell_news()
    show_answer(read_summary(folder), folder)
    progress, ending = terminal.getvalue().splitlines(), capsys.readouterr().out
    assert [line[:5] for line in progress] == ["Runti", *(f"[{n}/6]" for n in range(1, 7))]
    assert len(progress) + ending.count("\n") <= 40
    assert ending.index("best throughput") < ending.index("Step (ms)") < ending.index("more warn")


def test_a_terminal_gets_a_display_and_a_line_only_for_what_went_wrong(monkeypatch, reader):
    for name, value in {"TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    for event in [Planned(3), ended(0), ended(1, "oom", "Too [/big]."), started(2)]:
        events.append(event)
    events.append(Progressed("2", 75))
    with Display(terminal, reader).showing():
        eventually(lambda: "run 2, about 0:01:15 left" in terminal.getvalue(), patience_s=30)
    shown = terminal.getvalue()
    assert ("2 of 3 runs done" in shown, "oom. Too [/big]." in shown) == (True, True)
    assert "run 0" not in shown


def test_an_event_is_passed_on_once_and_only_when_it_is_whole(tmp_path, reader):
    display, path = Display(terminal := io.StringIO(), reader), tmp_path / "events"
    for event in [Failure("No data."), Failure("No data."), Notice("Waiting.")]:
        events.append(event)
    whole = b'{"type":"cut short\n' + path.read_bytes()
    for length, shown in [(-5, "No data.\n"), (None, "No data.\nWaiting.\n")]:
        path.write_bytes(whole[:length])
        display.tell_news()
        assert (terminal.getvalue(), display.tally.names_a_cause) == (shown, True)


def test_an_unforeseen_error_is_shown_by_its_cause(tmp_path):
    traceback = "Traceback (most recent call last):\n" + "  File x\n" * 50 + "KeyError: 'x'\n"
    (tmp_path / "log").write_text(f"noise\n{traceback}" + "more noise\n" * 50)
    shown = first_error(tmp_path / "log")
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
