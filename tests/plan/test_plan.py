import json
import shutil
import sys
from dataclasses import replace

import pytest
from support.workflows import Workdir

from trainmark.launch.images.plan import image_for
from trainmark.machine import software
from trainmark.paths import RunFolder
from trainmark.plan.planner import Situation, plan_wave
from trainmark.plan.policies import fixed_grid
from trainmark.records.record import Cost, Disturbance, Launch, Machine, Record, Timing
from trainmark.records.write import store, to_json
from trainmark.study.load import load_config
from trainmark.workflow.plan_view import show_plan
from trainmark.workflow.planning import make_plan


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return Workdir(tmp_path).configure()


def planned(cluster=False):
    return make_plan(load_config(), cluster=cluster).studies[0]


def pending():
    return [(run.cell.spec.cell.batch, run.repeat) for run in planned().pending()]


def finish(here, status="ok", **fields):
    records = [
        Record(status=status, spec=replace(run.cell.spec, repeat=run.repeat), **fields)
        for run in planned().pending()
    ]
    for record in records:
        store(here.study, record)
    return records


def grid(**axes):
    return {"grid": {"network": "mlp", "device": "cpu", "batch": 100, **axes}}


def rows(capsys):
    show_plan(load_config(), as_json=True)
    return json.loads(capsys.readouterr().out)


def test_only_a_new_batch_or_repeat_is_trained(here):
    finish(here)
    assert pending() == []
    here.configure(grid(batch=[100, 50]) | {"repeats": 2})
    assert sorted(pending()) == [(50, 0), (50, 1), (100, 1)]


def test_another_learning_rate_is_a_new_run_that_replaces_nothing(here):
    (old,) = finish(here)
    here.configure({"optimizer": {"learning_rate": 0.5}})
    (run,) = planned().pending()
    assert run.cell.spec.key != old.spec.key
    assert run.supersedes == []


def test_a_moved_folder_is_not_measured_again(here):
    finish(here)
    shutil.move("results", "elsewhere")
    here.configure(results="elsewhere")
    assert pending() == []


@pytest.mark.parametrize(
    ("status", "action"),
    [
        ("ok", "done"),
        ("oom", "done"),
        ("diverged", "done"),
        ("invalid", "done"),
        ("unsupported", "skip"),
        ("failed", "run"),
        ("timeout", "run"),
    ],
)
def test_a_stored_status_decides_the_next_invocation(here, status, action):
    finish(here, status)
    assert planned().cells[0].action == action


def test_out_of_memory_is_tried_again_once_the_request_changes(here):
    def ask_for(mem_mb):
        here.configure(devices={"cpu": {"kind": "cpu", "slurm": {"mem_mb": mem_mb}}})

    ask_for(1000)
    (record,) = finish(here, "oom", launch=Launch(memory_request_mb=1000))
    assert pending() == []
    ask_for(2000)
    assert [run.supersedes for run in planned().pending()] == [[record.id]]


def test_out_of_memory_beside_another_process_is_tried_again(here):
    finish(here, "oom", disturbance=Disturbance(other_gpu_processes=1))
    assert "another process" in planned().cells[0].reason


def test_remeasure_supersedes_and_its_crash_does_not_undo_the_measurement(here):
    (first,) = finish(here)
    here.configure(remeasure=True)
    assert [run.supersedes for run in planned().pending()] == [[first.id]]
    finish(here, "failed", supersedes=[first.id])
    here.configure()
    assert pending() == []


def test_a_damaged_record_is_measured_again(here):
    finish(here)
    (path,) = here.study.runs.glob("*/*.json")
    path.write_bytes(path.read_bytes()[:200])
    assert pending() == [(100, 0)]


def test_each_round_has_every_cell_once_in_an_order_of_its_own(here):
    batches = list(range(10, 20))
    here.configure(grid(batch=batches) | {"repeats": 3})
    order = pending()
    assert [repeat for _, repeat in order] == [0] * 10 + [1] * 10 + [2] * 10
    rounds = [tuple(batch for batch, repeat in order if repeat == index) for index in range(3)]
    assert all(sorted(batches_of_round) == batches for batches_of_round in rounds)
    assert len({*rounds, tuple(batches)}) == 4
    assert pending() == order


def test_the_ceiling_is_measured_once_for_each_precision(here):
    def measuring():
        return sorted(r.cell.spec.cell.precision for r in planned().pending() if r.measure_ceiling)

    wider = grid(batch=[100, 50], precision=["float32", "mixed_bfloat16"]) | {"repeats": 2}
    here.configure(wider)
    assert measuring() == ["float32", "mixed_bfloat16"]
    here.configure()
    finish(here, cost=Cost(ceiling_flops_per_s=1e9))
    here.configure(wider)
    assert measuring() == ["mixed_bfloat16"]


def test_absent_hardware_is_skipped_here_but_never_for_a_cluster(here):
    here.configure(grid(device="gpu"))
    (entry,) = planned().manifest().cells
    assert (entry.status, pending()) == ("skipped", [])
    assert "Needs 1 GPU, and found none" in entry.reason
    assert planned(cluster=True).cells[0].action == "run"


@pytest.mark.parametrize(
    ("missing", "flavour"), [(None, None), ("tensorflow", "cpu"), ("keras", "cpu")]
)
def test_only_a_framework_that_is_missing_gets_an_environment(here, monkeypatch, missing, flavour):
    monkeypatch.setitem(sys.modules, missing or "absent", None)
    software.is_installed.cache_clear()
    config = load_config()
    (cell,) = planned().cells
    image = image_for("host", cell.spec, cell.device, config)
    software.is_installed.cache_clear()
    assert (cell.action, image and image.flavour) == ("run", flavour)


def test_the_json_has_the_axes_an_action_and_a_reason_for_each_cell(here, capsys):
    here.configure(grid(precision=["float32", "tf32"]))
    run, skip = rows(capsys)
    assert {"study": "tiny", "network": "mlp", "batch": 100, "jit": False}.items() <= run.items()
    assert (run["action"], skip["action"]) == ("run", "skip")
    assert "TF32" in skip["reason"]
    assert not here.study.root.exists()


@pytest.mark.parametrize(("keras", "noted"), [("3.0.0", True), (None, False)])
def test_the_plan_says_when_finished_cells_ran_under_other_software(here, capsys, keras, noted):
    versions = {"keras": keras or software.installed_version("keras")}
    finish(here, machine=Machine(software=versions), launch=Launch(runtime="host"))
    (row,) = rows(capsys)
    assert row["action"] == "done"
    assert ("other software (keras 3.0.0, now" in row["reason"]) == noted


def test_a_record_that_analysis_cannot_use_does_not_settle_its_run(here):
    finish(here, timing=Timing(window_steps=[5], window_s=[0.0]))
    assert pending() == [(100, 0)]


def test_a_run_that_was_cut_off_while_being_measured_again_resumes(here):
    here.configure({"repeats": 2})
    _, second = finish(here)
    run = RunFolder(here.study.work / f"{second.spec.key}-1")
    run.root.mkdir(parents=True)
    run.checkpoint(5).touch()
    assert [(run.repeat, run.supersedes) for run in planned().pending()] == [(1, [second.id])]
    run.draft.write_text(to_json(second))  # so these are the leavings of the stored run itself
    assert pending() == []


def test_streaming_the_data_is_another_run(here):
    finish(here)
    here.configure({"device_data_mb": 0})
    assert [run.supersedes for run in planned().pending()] == [[]]


def test_a_run_that_never_settles_is_issued_once_in_an_invocation(here):
    study = planned().study
    (spec,) = study.specs
    crowded = Record(status="oom", spec=spec, disturbance=Disturbance(other_gpu_processes=1))
    situation = Situation({spec.key: [crowded]})
    (run,) = plan_wave(study, fixed_grid, situation).pending()
    assert plan_wave(study, fixed_grid, replace(situation, issued={run.name})).pending() == []
