"""What is refused before anything is submitted. tests/cluster has the rest, on a real cluster."""

import pytest
from support.clusters import ON_SLURM
from support.workflows import Workdir


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--executor", "slurm-jobstep", "--jobs", "1"), "The executor 'slurm-jobstep' cannot"),
        ((*ON_SLURM, "--slurm-array-jobs", "all"), "--slurm-array-jobs would give every run"),
    ],
)
def test_a_way_to_submit_that_ignores_a_runs_hardware_is_refused(tmp_path, arguments, words):
    here = Workdir(tmp_path).configure()
    assert here.run(*arguments, status=1).splitlines()[-1].startswith(f"trainmark: {words}")
    assert not here.study.root.exists()
