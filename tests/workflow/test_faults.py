import os
import subprocess
import sys

import pytest
from support.workflows import WITHOUT_A_FRAMEWORK, Workdir

from trainmark.paths import ASSETS

pytestmark = pytest.mark.slow


def test_no_fault_of_the_quick_campaign_loses_a_record_or_changes_a_loss():
    campaign = [sys.executable, ASSETS / "benchmarks/faults.py", "--quick"]
    ended = subprocess.run(
        campaign, env=os.environ | WITHOUT_A_FRAMEWORK, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.count("killed") == 4


def test_a_killed_worker_fails_and_the_next_invocation_resumes_it(tmp_path):
    here = Workdir(tmp_path)
    grid = {"network": "flaky", "device": "cpu", "batch": 100}
    study = {"grid": grid, "epochs": 20, "checkpoint_seconds": 0.5}
    here.configure(study, networks=here.unreliable_network("dawdle"))
    running = here.start()
    running.until(here.checkpoints)
    here.processes("worker.py")[0].kill()
    assert "killed by SIGKILL" in running.finish(status=1)
    here.order("behave")
    here.run("--until", "study")
    killed, resumed = here.records()
    assert (killed.status, resumed.status, resumed.supersedes) == ("failed", "ok", [killed.id])
    assert len(resumed.timing.resumed_at_steps) == 1


def test_replica_rng_is_a_target_of_its_own(tmp_path):
    Workdir(tmp_path, framework=True).configure().run("replica_rng")
    tables = list((tmp_path / "results/replica-rng/tables").glob("*.csv"))
    assert "Dropout" in tables[0].read_text()
    assert not (tmp_path / "results/tiny").exists()
