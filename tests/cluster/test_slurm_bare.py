"""The workflow on a real SLURM cluster that has no accounting and does not hand GPUs out."""

import sys

import pytest
from support.clusters import ON_SLURM, empty_queue, jobs_of, running_cluster
from support.workflows import Workdir

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster():
    with running_cluster("bare"):
        yield


@pytest.fixture
def here(cluster, tmp_path):
    yield Workdir(tmp_path)
    empty_queue()


@pytest.mark.parametrize("status_command", ["squeue", "sacct"])
def test_a_run_is_followed_to_its_end_whether_or_not_the_status_command_works(here, status_command):
    here.configure().run(*ON_SLURM, "--slurm-status-command", status_command, "--until", "study")
    assert [record.status for record in here.records()] == ["ok"]


def test_a_gpu_profile_takes_a_whole_node_and_looks_for_its_gpus_there(here):
    gpu = {"kind": "gpu", "python": sys.executable}  # or CUDA would be fetched
    here.configure(
        {"grid": {"network": "mlp", "device": "gpu", "batch": 100}}, devices={"gpu": gpu}
    )
    here.run(*ON_SLURM, status=1)
    (job,) = jobs_of(here)
    assert "gres" not in job.partition("Comment=")[0]
    (record,) = here.records()
    assert (record.status, record.launch.exclusive) == ("failed", True)
    assert record.reason == "Needs 1 GPU, and found none (no NVIDIA driver)."
