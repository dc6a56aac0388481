"""A run on one node opens no port to the network. These list the sockets of real workers."""

import json
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LIST = """
def note_listeners(folder):
    import json, os, pathlib, psutil
    sockets = psutil.Process().net_connections()
    hosts = [each.laddr.ip for each in sockets if each.status in ("LISTEN", "NONE")]
    pathlib.Path(folder, f"listeners-{os.getpid()}").write_text(json.dumps(hosts))
"""
# In every rank, when it has trained and is about to exit.
WORKER = f"""{LIST}
import os, sys
from trainmark.worker import main, process
leave = process.leave
process.leave = lambda status: (note_listeners(os.path.dirname(sys.argv[1])), leave(status))
main.main()
"""
# NCCL opens its bootstrap's port before it asks for a GPU.
NCCL = f"""{LIST}
import ctypes, importlib.util, sys
from trainmark.spec.cell import Cell
from trainmark.spec.run import Shape
from trainmark.worker import process
process.prepare(Cell("mlp", "gpu", 8), Shape("gpu", 2), 1)
[folder] = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
nccl = ctypes.CDLL(folder + "/lib/libnccl.so.2")
assert nccl.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
note_listeners(sys.argv[1])
"""


def listeners(folder):
    files = list(Path(folder).glob("listeners-*"))
    assert files
    return [ip_address(host) for file in files for host in json.loads(file.read_text())]


@pytest.fixture(autouse=True)
def site_settings(monkeypatch):
    """Were one of them used, the run would fail or listen elsewhere."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "site0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "^lo")


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_two_replicas_listen_on_loopback_or_not_at_all(workers, framework):
    settings = {"replicas": 2, "steps": 1, "samples": (32, 0), "repeat": 1}
    if framework == "torch":
        job = workers.native("mlp", **settings)
    else:
        job = workers.job(framework=framework, jit=framework == "jax", **settings)
    (folder := Path(job.run_dir)).mkdir(parents=True)
    (folder / "job.json").write_text(job.to_json())
    output = subprocess.check_output([sys.executable, "-c", WORKER, folder / "job.json"], text=True)
    assert "ok" in output.splitlines()
    hosts = listeners(folder)
    assert all(host.is_loopback for host in hosts), hosts
    assert len(hosts) >= (3 if framework == "torch" else 0)  # the store, and Gloo in each rank


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL exists only there")
def test_nccls_bootstrap_listens_on_loopback(tmp_path):
    subprocess.run([sys.executable, "-c", NCCL, tmp_path], check=True)
    assert {host.is_loopback for host in listeners(tmp_path)} == {True}
