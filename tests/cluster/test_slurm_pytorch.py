"""PyTorch across the two nodes of a real SLURM cluster, runs that take turns, and a fleet."""

import json
import subprocess
import sys

import pytest
from support import modules
from support.clusters import ON_SLURM, empty_queue, jobs_of, queued, running_cluster, slurm
from support.workflows import Workdir, eventually

from trainmark.analysis.audit import audit_cells
from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise
from trainmark.report.terminal import show_answer

pytestmark = pytest.mark.cluster

ONE_CORE = {"kind": "cpu", "slurm": {"cpus": 1}}
# It sleeps and does not compute, so that a busy test machine slows both nodes little and alike.
SLEEPING = """
import itertools, os, pathlib, time
from trainmark import timed
is_slow = os.environ["SLURMD_NODENAME"] == pathlib.Path("slow").read_text()
for _ in timed(itertools.count()):
    time.sleep(0.15 if is_slow else 0.1)
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster():
        yield


@pytest.fixture
def here(cluster, tmp_path):
    yield Workdir(tmp_path)
    empty_queue()


def train(here):
    return here.run(*ON_SLURM, "--until", "study")


def scripted(here, device, slow="", **study):
    (here.root / "train.py").write_text(SLEEPING)
    (here.root / "slow").write_text(slow)
    study = {
        "grid": {"network": "own", "device": "cpu", "batch": 1},
        "epochs": None,
        "steps": 20,
    } | study
    return here.configure(
        study, devices={"cpu": device}, networks={"own": {"command": "python train.py"}}
    )


def fleet(here):
    command = [
        sys.executable,
        "-m",
        "trainmark",
        "fleet",
        here.study.root,
        "--json",
        "--threshold",
        "20",
    ]
    done = subprocess.run(command, env=here.environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_an_unedited_script_is_timed_and_audited_across_two_nodes(here):
    (here.root / "train.py").write_text("""
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    time.sleep(0.02 + 0.03 * torch.distributed.get_rank())
    optimizer.zero_grad(); model(torch.rand(4, 8)).square().mean().backward(); optimizer.step()
""")
    here.configure(
        {"grid": {"network": "own", "device": "two", "batch": None}, "epochs": None, "steps": 10},
        devices={"two": ONE_CORE | {"nodes": 2}},
        networks={"own": {"command": "torchrun --nproc-per-node {replicas} train.py"}},
    )
    train(here)
    [row] = summarise(load_results(here.study)).rows
    record = row.of.runs[0].record
    assert (record.status, len(record.launch.nodes), row.samples_per_step) == ("ok", 2, 8)
    assert row.step_ms.value > 50
    assert record.watched.first_steps[0].ranks_agree


def test_gpt_2_agrees_across_two_nodes_under_ddp_and_fsdp(here):
    args = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 258}
    grid = {"network": "gpt", "device": ["one", "pair"], "batch": 8, "strategy": ["auto", "fsdp"]}
    study = {"dataset": "text", "grid": grid, "exclude": {"device": "one", "strategy": "fsdp"}}
    here.configure(
        study | {"epochs": None, "steps": 3},
        devices={"one": ONE_CORE, "pair": ONE_CORE | {"nodes": 2}},
        networks={"gpt": {"transformers": "gpt2", "task": "causal-lm", "args": args}},
        datasets={"text": modules.corpus(here.root).model_dump()},
    )
    train(here)
    assert [audit.verdict for audit in audit_cells(load_results(here.study).cells).values()] == [
        "agrees"
    ] * 3
    _, replicated, sharded = here.records()
    assert replicated.launch.nodes == sharded.launch.nodes == ["n1", "n2"]
    assert (replicated.evidence.parameter_shares, sharded.evidence.parameter_shares) == (
        [1, 1],
        [0.5, 0.5],
    )


def test_a_round_takes_turns_in_one_job(here):
    grid = {"network": "own", "device": "cpu", "batch": 1, "env.NAME": ["a", "b"]}
    roomy = {"kind": "cpu", "slurm": {"cpus": 1, "mem_mb": 4000}}
    train(scripted(here, roomy, grid=grid, interleave=True))
    one, other = here.records()
    assert (one.status, other.status, len(jobs_of(here))) == ("ok", "ok", 1)
    assert one.launch.turns == other.launch.turns is not None


def test_a_slow_node_is_measured_again_and_named(here):
    train(scripted(here, ONE_CORE | {"each": "node"}, slow="n2", repeats=2))
    assert {(each.spec.shape.unit.nodes, each.machine.node) for each in here.records()} == {
        (("n1",), "n1"),
        (("n2",), "n2"),
    }
    status, output = fleet(here)
    assert (status, [node["name"] for node in json.loads(output)["slow_nodes"]]) == (1, ["n2"])


def test_with_no_slow_node_none_is_named(here, capsys):
    train(scripted(here, ONE_CORE | {"each": "node"}, repeats=3))
    show_answer(summarise(load_results(here.study)), here.study)
    assert f"trainmark fleet {here.study.root}" in capsys.readouterr().out
    status, output = fleet(here)
    assert (status, json.loads(output)["slow_nodes"]) == (0, [])


def test_nodes_that_are_drained_or_busy_hold_nothing_up(here):
    slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad fan")
    slurm("sbatch", "--nodelist=n1", "--exclusive", "--output=/dev/null", "--wrap", "sleep 600")
    eventually(lambda: queued("--states=RUNNING"))
    try:
        train(scripted(here, {"kind": "cpu", "each": "node", "slurm": {"wait_minutes": 0.05}}))
    finally:
        slurm("scontrol", "update", "NodeName=n2", "State=RESUME")
    busy, drained = load_results(here.study).cells
    assert (busy.status, busy.reason[:23]) == ("timeout", "Its node was still busy")
    assert (drained.status, drained.reason) == ("skipped", "Node n2 is drained (bad fan).")
    assert len(queued()) == 1
