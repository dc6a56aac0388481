"""A profile with `each`, from the nodes that it finds to the jobs that it asks for."""

from collections import Counter

import pytest

from trainmark.machine import hardware, slurm
from trainmark.machine.hardware import Node
from trainmark.plan.resolve import resolve_studies
from trainmark.plan.units import pairs, with_units
from trainmark.spec.errors import UserError
from trainmark.study.load import load_config, parse_overrides
from trainmark.workflow.slurm_request import request_for

# As `sinfo --Node` prints the fields that are asked for.
LISTING = """\
a1|gpu*|idle|gpu:a100:4(S:0-1)|ib,big|none
a2|gpu*|mixed|gpu:a100:2(S:0),gpu:t4:1,mps:400|ib|none
a3|gpu*|drained|gpu:4|ib|bad fan | again
a4|gpu*|idle*|gpu:4|(null)|none
a1|debug|idle|gpu:a100:4(S:0-1)|ib,big|none
c1|cpu|allocated|(null)|(null)|none"""


@pytest.mark.parametrize(
    ("wish", "found"),
    [
        ((None, None, None), {"a1": 4, "a2": 3, "a3": 4, "a4": 4}),
        (("debug,cpu", None, None), {"a1": 4, "c1": 0}),
        (("gpu", "ib&big", None), {"a1": 4}),
        (("gpu", "big|ib", "a100"), {"a1": 4, "a2": 2, "a3": 0}),
    ],
)
def test_a_partition_s_nodes_and_their_gpus_are_listed(monkeypatch, wish, found):
    monkeypatch.setattr(slurm, "ask", lambda *_: LISTING)
    listed = hardware.nodes_of(*wish)
    assert {node.name: node.gpus for node in listed} == found
    assert {node.name for node in listed if node.problem} == {"a3", "a4"} & set(found)


@pytest.mark.parametrize("count", [2, 3, 4, 7, 100])
def test_each_node_meets_a_few_different_partners(count):
    met = [
        tuple(node.name for node in pair) for pair in pairs([Node(f"n{n}") for n in range(count)])
    ]
    partners = Counter(name for pair in met for name in pair)
    assert len(set(met)) == len(met)
    assert len(partners) == count
    assert min(count - 1, 2) <= min(partners.values()) <= max(partners.values()) <= 3


def test_the_fleet_study_pins_each_run_to_its_gpu_node_or_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = [Node("a", 2), Node("b", 2), Node("c", 2, "Node c is down."), Node("d")]
    [written] = resolve_studies(load_config([], {"run": "fleet"}))
    study, absent = with_units(written, lambda device: cluster)
    cells = Counter(spec.shape.unit.of for spec in study.specs)
    assert cells == {"each-gpu": 12, "gpu-nodes": 3, "gpu-pairs": 1, "cpu-nodes": 8, "cpu-pairs": 3}
    assert set(absent) == {"each-gpu.c.gpu0", "each-gpu.c.gpu1", "gpu-nodes.c", "cpu-nodes.c"}
    shapes = {spec.cell.device: spec.shape for spec in study.specs}

    def asked(name):
        request = request_for(study.devices[name], {}, unit=shapes[name].unit)
        return request["slurm_extra"], request["gres"], request["nodes"], shapes[name].replicas

    assert asked("each-gpu.b.gpu1") == ("--nodelist=b", "gpu:2", 1, 1)
    assert asked("gpu-pairs.a.b") == ("--nodelist=a,b", "gpu:2", 2, 2)
    assert with_units(written, lambda device: [Node("d")])[1]["each-gpu"].startswith(
        "Needs a node with GPUs"
    )


def test_only_the_listed_nodes_are_checked_and_an_unknown_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = [Node(f"n{n:02}", 1) for n in range(12)]
    config = load_config([], parse_overrides(["run=fleet", "only_nodes=n[01-02,10]"]))
    [written] = resolve_studies(config)
    study, _ = with_units(written, lambda device: cluster, config.only_nodes)
    assert {node for spec in study.specs for node in spec.shape.unit.nodes} == {"n01", "n02", "n10"}
    with pytest.raises(UserError, match="only_nodes: the study's nodes do not include n1"):
        with_units(written, lambda device: cluster, ["n01", "n1"])


def test_profiles_that_find_nothing_are_absent_and_not_unsupported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [written] = resolve_studies(load_config([], {"run": "fleet"}))
    study, absent = with_units(written, lambda device: [Node("d")])
    cells = study.manifest(lambda spec: absent.get(spec.cell.device)).cells
    assert {cell.reason for cell in cells if cell.cell.network == "all-reduce"} == {
        "Needs a node with GPUs, and found none.",
        "Needs two nodes with GPUs, and found none.",
        "Needs two nodes, and found none.",
    }
