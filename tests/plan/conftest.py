import pytest
from support.workflows import Workdir


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Writes the config of one study, in a folder that is the current one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    def configure(axes, devices=None, remeasure=False, networks=None, **settings):
        grid = {"network": "mlp", "device": "cpu", "batch": 100} | axes
        devices = devices or {"cpu": {"kind": "cpu", "memory_mb": 500}}
        here = Workdir(tmp_path)
        keys = {"devices": devices, "remeasure": remeasure, "networks": networks or {}}
        return here.configure({"grid": grid, **settings}, **keys)

    return configure
