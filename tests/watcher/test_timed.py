"""A user's own script, timed through `timed` by the real launcher and worker."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest
from support.scripts import launched, queued

from trainmark import timing
from trainmark.analysis.run import measure
from trainmark.machine import software

SLEEPING = "import os, time\nfrom trainmark import timed\n"
PLAIN = """
import sys, time
from trainmark.timing import timed

class Batch:
    shape = (int(sys.argv[1]), 3)

class Loader:
    def __len__(self):
        return 10
    def __iter__(self):
        for _ in range(10):
            time.sleep(0.01)
            yield Batch()

print(sys.argv[2:], sys.prefix)
try:
    for epoch in range(int(sys.argv[2])):
        for batch in timed(Loader()):
            time.sleep(0.03)
        time.sleep(0.5)  # an evaluation
finally:
    print("tidied up")
"""


def test_outside_trainmark_timed_gives_the_loader_back_and_imports_nothing_heavy():
    loader = [1, 2]
    assert timing.timed(loader) is loader
    program = "from trainmark import timed; timed([]); import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pydantic", "torch", "socket", "trainmark.worker"} & set(imported)


def test_steps_are_timed_without_what_lies_between_epochs_and_the_script_saves_nothing(tmp_path):
    hostile = "a b; $(touch hacked) {batch}"
    command = "python train.py {batch} 1000 --name={name} '{\"json\": 1}' {{batch}}"
    [record], [log] = launched(tmp_path, PLAIN, command, args={"name": hostile}, steps=20)
    assert (record.status, record.warnings) == ("ok", [])
    assert (sum(record.timing.window_steps), record.history.steps) == (20, [])
    # Sleeps give a floor. With the evaluations, the input's share would be a tenth.
    assert sum(record.timing.window_s) > 20 * 0.04
    assert 0.15 < record.evidence.input_wait_share < 0.5
    assert record.evidence.replica_batches == [8]
    assert repr(["1000", f"--name={hostile}", '{"json": 1}', "{batch}"]) in log
    assert "tidied up" not in log
    assert not (tmp_path / "hacked").exists()


def test_a_script_that_ends_early_or_takes_another_batch_is_kept_with_a_warning(tmp_path):
    [record], _ = launched(tmp_path, PLAIN, "python train.py 5 2", steps=1000)
    assert record.status == "ok"
    assert "took 5 samples a step" in record.warnings[0]
    assert measure(record).samples_per_step == 5
    assert f"ended by itself, after {sum(record.timing.window_steps)} timed" in record.warnings[1]


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ("print('all done')", "failed", "never updated its weights.*all done"),
        ("import absent", "failed", "exited with status 1.*No module named 'absent'"),
        ("for n in timed(range(9**9)): 1 / (n - 3)", "failed", "status 1.*ZeroDivisionError"),
        ("for n in timed(range(9**9)): os.abort()", "failed", "killed by signal 6"),
        ("for n in timed(range(9)): bytearray(2**60)", "oom", "Out of host memory"),
        ("for n in timed(range(2)): pass", "failed", "ended before it was warmed up"),
        (
            "for n in timed(range(9)): print('stuck'); time.sleep(999)",
            "timeout",
            "hangs at train.py, line 3.*stuck",
        ),
        ("while True: pass", "timeout", "no step at train.py, line 3"),
        (
            "for n in timed(range(99)): time.sleep(0.03); n < 9 or exit()",
            "failed",
            "gave up.*line 3",
        ),
    ],
)
def test_a_script_that_goes_wrong_gets_a_clear_outcome(tmp_path, script, status, reason):
    script = f"import os, time\nfrom trainmark.timing import timed\n{script}"
    stall = {"stall_seconds": 4, "patience_seconds": 2} if status == "timeout" else {"steps": 20}
    [record], _ = launched(tmp_path, script, "python train.py", **stall)
    assert record.status == status
    assert re.search(reason, record.reason), record.reason


def test_a_device_s_own_python_runs_the_worker_and_the_script(tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    device = {"kind": "cpu", "python": "own/bin/python"}
    [lacking], _ = launched(tmp_path, PLAIN, "python train.py 8 9", device=device)
    assert (lacking.status, "with NumPy installed" in lacking.reason) == ("failed", True)
    (site,) = tmp_path.glob("own/lib/*/site-packages")
    for part in Path(sysconfig.get_path("purelib")).glob("numpy*"):
        (site / part.name).symlink_to(part)
    software.python_problem.cache_clear()
    [record], [log] = launched(tmp_path, PLAIN, "python train.py 8 9", device=device)
    assert (record.status, str(tmp_path / "own") in log) == ("ok", True)


def test_a_profile_s_threads_hold_although_snakemake_sets_each_library_s(tmp_path, monkeypatch):
    for library in ("OMP", "OPENBLAS", "GOTO", "MKL"):
        monkeypatch.setenv(f"{library}_NUM_THREADS", "2")
    script = """
import os, numpy
from trainmark import timed

square = numpy.ones((512, 512))
square @ square
print("threads:", len(os.listdir("/proc/self/task")), os.environ.get("MKL_NUM_THREADS"))
for _ in timed(range(10**9)):
    square @ square
"""
    _, (log,) = launched(tmp_path, script, "python train.py", device={"kind": "cpu", "threads": 1})
    assert "threads: 1 None" in log


@pytest.mark.parametrize(
    ("batches", "samples"),
    [
        ("[np.zeros((4, 8))] * 999", 4),
        ("[['a text'] * 6] * 999", 6),
        ("[np.zeros((8, 3))] + [np.zeros((2, 3))] * 999", 2),
        ("[{'x': np.zeros((3, 8)), 'y': np.zeros(3)}] * 999", 3),
    ],
)
def test_samples_are_counted_and_not_taken_from_the_cell(tmp_path, batches, samples):
    script = f"{SLEEPING}import numpy as np\nfor _ in timed({batches}): time.sleep(0.01)"
    [record], _ = launched(tmp_path, script, "python train.py")
    run = measure(record)
    assert run.samples_per_step == samples
    assert run.samples_per_s < samples / 0.01


@pytest.mark.parametrize("start", ["threading.Thread", "multiprocessing.Process"])
def test_what_a_producer_gains_at_the_start_or_in_other_runs_turns_is_not_timed(tmp_path, start):
    script = f"""{SLEEPING}import multiprocessing, queue, threading
ready = (queue if "threading" in "{start}" else multiprocessing).Queue(50)
def produce():
    while True:
        time.sleep(0.04)
        ready.put(1)
{start}(target=produce).start()
time.sleep(0.6)
for _ in timed(iter(ready.get, 0)): pass  # {{n}}
"""
    records, _ = launched(
        tmp_path, script, "python train.py {n}", grid={"args.n": [1, 2]}, steps=25, interleave=True
    )
    assert records[0].launch.turns == records[1].launch.turns is not None
    assert min(measure(record).step_ms for record in records) > 38


def test_all_that_a_script_started_is_ended_and_none_of_it_gets_to_save(tmp_path):
    (tmp_path / "run.sh").write_text(
        "trap 'touch trapped' EXIT TERM\nexport PYTHONPATH=.\npython train.py\ntouch went-on\n"
    )
    script = f"""{SLEEPING}import atexit, signal, subprocess
subprocess.run("setsid sleep 999 & echo $! > daemon", shell=True)
atexit.register(open, "saved", "w")
signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
for _ in timed(range(999)): time.sleep(0.01)
"""
    [record], [log] = launched(tmp_path, script, "bash run.sh")
    assert record.status == "ok", log
    assert not {"saved", "trapped", "went-on"} & {path.name for path in tmp_path.iterdir()}
    daemon = int((tmp_path / "daemon").read_text())
    assert not psutil.pid_exists(daemon) or psutil.Process(daemon).status() == "zombie"


@pytest.mark.parametrize(
    ("command", "edited"),
    [
        ("python train.py", "delay.json"),
        ("bash run.sh", "inner/delays.py"),
        ("python -m inner.train", "inner/delays.py"),
    ],
)
def test_an_edit_to_a_file_that_the_script_was_seen_to_read_makes_new_runs(
    tmp_path, command, edited
):
    loop = "for _ in timed(range(999)): time.sleep(DELAY); open('log.txt', 'a').write('.')"
    (tmp_path / "inner").mkdir()
    files = {
        "delay.json": "0.01",
        "inner/delays.py": "DELAY = 0.01",
        "inner/train.py": f"{SLEEPING}from .delays import DELAY\n{loop}",
        "run.sh": "exec python -m inner.train",
        "log.txt": "",
        "unread.txt": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    script = (
        f"{SLEEPING}name = 'delay' + '.json'\nDELAY = "
        f"float(open(name).read())\nopen('log.txt').read()\n{loop}"
    )
    launched(tmp_path, script, command)
    (tmp_path / "unread.txt").write_text("edited")
    assert not queued(tmp_path, script, command).groups
    (tmp_path / edited).write_text(files[edited].replace("0.01", "0.03"))
    [record], _ = launched(tmp_path, script, command)
    assert measure(record).step_ms > 30


def test_a_script_is_not_told_that_slurm_has_started_its_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "sitecustomize.py").write_text("print('own start-up')")
    script = (
        f"{SLEEPING}print('tasks:', os.environ.get('SLURM_NTASKS'))\nfor _ in timed(range(999)): "
        "time.sleep(0.01)"
    )
    _, [log] = launched(tmp_path, script, f"env PYTHONPATH={tmp_path} python train.py")
    assert "own start-up\ntasks: None" in log
