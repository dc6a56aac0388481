import csv
import json
import random
from dataclasses import replace
from itertools import combinations

import pytest
from support.records import make_record, make_runs, make_study
from typer.testing import CliRunner

from trainmark.cli import app
from trainmark.records.manifest import Entry
from trainmark.records.record import Cost, Disturbance, Machine
from trainmark.spec.run import Shape, Unit

NODES = [f"n{n}" for n in range(6)]


def runs(nodes, gpu=None, ms=10.0, count=3, noise=0.004, of="each", **changes):
    """`nodes` is a name, or two with a space between them."""
    unit = Unit(of, tuple(nodes.split()), gpu)
    shape = Shape("gpu", 1, len(unit.nodes), unit=unit)
    draw = random.Random(f"{unit}{changes.get('network')}")
    device = "-".join([of, *unit.nodes, str(gpu)])
    times = [ms * draw.lognormvariate(0, noise) for _ in range(count)]
    made = make_runs(times, device=device, **changes)
    return [replace(record, spec=replace(record.spec, shape=shape)) for record in made]


def gpus(slow=(), nodes=NODES, **changes):
    slow = dict(slow)
    return [
        record
        for node in nodes
        for gpu in range(2)
        for record in runs(node, gpu, 10 * (slow.get(node) or slow.get((node, gpu), 1)), **changes)
    ]


def links(slow):
    cost = Cost(reduced_bytes=10**8)
    return [
        record
        for pair in combinations(NODES, 2)
        for record in runs(" ".join(pair), None, 30 if slow(pair) else 10, of="pairs", cost=cost)
    ]


def drained(node):
    spec = runs(node)[0].spec
    return Entry(spec.cell, spec.key, spec.shape, "skipped", f"Node {node} is drained.")


@pytest.fixture
def check(tmp_path):
    def check(records, unrun=(), *options):
        make_study(tmp_path, records, unrun)
        return CliRunner().invoke(app, ["fleet", str(tmp_path), *options])

    return check


@pytest.fixture
def verdict(check):
    return lambda records, unrun=(): json.loads(check(records, unrun, "--json").stdout)


def names(found, key):
    return [each["name"] for each in found[key]]


def test_only_the_listed_nodes_are_compared(check):
    assert check(gpus({"n5": 1.5}), [drained("n9")]).exit_code == 1
    found = check([], (), "--only-nodes", "n[0-3]")
    assert (found.exit_code, "None of the 8 units" in found.stdout) == (0, True)
    unknown = check([], (), "--only-nodes", "n[5-6]")
    assert (unknown.exit_code, "no timing of n6" in unknown.stderr) == (2, True)


def test_each_kind_of_work_is_compared_on_its_own(verdict, tmp_path):
    memory_bound = gpus({**dict.fromkeys(NODES, 5), "n1": 8}, network="lstm")
    found = verdict([*gpus({("n4", 1): 1.3}), *memory_bound])
    assert (names(found, "slow_nodes"), names(found, "slow_units")) == (["n1"], ["n4:gpu1"])
    assert found["slow_nodes"][0]["group"] == "lstm-each-b32"
    assert (tmp_path / "fleet/exclude.txt").read_text() == "n1,n4\n"


def test_a_slow_gpu_explains_its_nodes_slow_all_reduce(verdict):
    whole = [run for n in NODES for run in runs(n, ms=20 if n in ("n2", "n4") else 10, of="nodes")]
    found = verdict([*gpus({("n4", 1): 2}), *whole])
    assert (names(found, "slow_nodes"), names(found, "slow_units")) == (["n2"], ["n4:gpu1"])
    assert found["notes"] == ["n4 is also slow in mlp-nodes-b32, which its slow GPU may explain."]


def test_a_nodes_only_gpu_is_named_with_it(verdict):
    found = verdict([*runs("a", 0), *runs("b", 0, 20)])
    assert (names(found, "slow_nodes"), names(found, "slow_units")) == (["b"], ["b:gpu0"])


def test_models_are_compared_apart_and_a_lone_one_is_listed(verdict):
    older = gpus(dict.fromkeys("ab", 3), ["a", "b"], machine=Machine("Old GPU"))
    found = verdict([*gpus(machine=Machine("New GPU")), *older, *runs("c", 0, 50)])
    assert (found["exit_status"], found["ok_units"]) == (0, 16)
    assert names(found, "not_compared") == ["c:gpu0"]


def test_links_to_older_cards_and_smaller_nodes_are_compared_apart(verdict):
    def machine(node):
        return Machine("Old GPU" if node == "n5" else "New GPU")

    def whole(node, count):
        made = runs(node, ms=10 * count, of="nodes", machine=machine(node))
        shape = replace(made[0].spec.shape, replicas=count)
        return [replace(record, spec=replace(record.spec, shape=shape)) for record in made]

    paired = [replace(r, machine=machine("n0")) for r in links(lambda pair: "n5" in pair)]
    nodes = [record for node in NODES for record in whole(node, 8 if node == "n1" else 4)]
    found = verdict([*paired, *nodes])
    assert (found["exit_status"], found["exclude"]) == (0, [])


def test_one_run_is_not_enough_to_name_a_unit(verdict):
    found = verdict([*gpus(), *runs("n9", 0, 30, count=1)])
    assert (found["exit_status"], names(found, "unclear")) == (3, ["n9:gpu0"])
    assert found["unclear"][0]["reason"] == "It was measured only once."


def test_of_two_noisy_nodes_the_much_slower_is_named(verdict):
    found = verdict([*runs("a", count=5, noise=0.15), *runs("b", ms=20, count=5, noise=0.15)])
    assert (names(found, "slow_nodes"), found["slow_units"], found["unclear"]) == (["b"], [], [])


def test_what_was_not_measured_is_listed_and_never_ok(verdict, tmp_path):
    crashed = runs("n7", status="failed", reason="CUDA found no device.")
    found = verdict([*runs("a"), *runs("b"), *crashed], [drained("n8")])
    reasons = {each["name"]: each["reason"] for each in found["not_measured"]}
    assert reasons == {"n7": "CUDA found no device.", "n8": "Node n8 is drained."}
    assert (found["exit_status"], found["ok_units"]) == (0, 2)
    assert "Node n8 is drained." in (tmp_path / "fleet/fleet.html").read_text()


def test_a_check_that_reached_few_nodes_does_not_pass(check):
    done = check([*runs("a"), *runs("b")], [drained(node) for node in "cde"])
    assert (done.exit_code, "most units were not measured" in done.stdout) == (3, True)


def test_a_node_that_just_misses_being_named_and_a_stalled_run_get_notes(verdict):
    once = [*runs("n8", 0, 30, count=1), *runs("n8", 1, 30, count=1)]
    stalled = [*runs("n9", 0, count=4), *runs("n9", 0, 40, count=5)[4:]]
    found = verdict([*gpus(), *once, *stalled])
    assert names(found, "slow_nodes") == []
    assert [note.rpartition(": ")[2] for note in found["notes"]] == ["n9.", "n8."]


def test_one_node_of_two_drained_cannot_tell(check):
    done = check(runs("a"), [drained("b")])
    assert done.exit_code == 3
    assert "b. Not measured: Node b is drained." in done.stdout


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (runs("a"), [], "only one unit, a."),
        ([make_record()], [], "no cell that is pinned"),
        ([*runs("a"), *runs("b")], ["--time", "ms"], "is a folder"),
    ],
)
def test_what_cannot_be_checked_is_refused(check, records, options, message):
    done = check(records, (), *options)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_sensors_give_the_cause_but_not_what_all_share(verdict):
    usual = Disturbance(throttling=["power cap"], gpu_power_limit_w=300, gpu_link_width=16)
    ill = Disturbance(throttling=["power cap", "heat"], gpu_power_limit_w=200, gpu_link_width=4)
    found = verdict([*gpus(disturbance=usual), *runs("n9", 0, 15, disturbance=ill)])
    assert found["slow_units"][0]["causes"] == [
        "power cap of 200 W, where others have 300 W",
        "link width of x4, where others have x16",
        "throttled by heat",
    ]


def test_one_slow_pair_is_a_link_and_excludes_no_node(verdict, tmp_path):
    found = verdict(links(lambda pair: pair == ("n1", "n3")))
    assert (names(found, "slow_units"), found["slow_nodes"]) == (["n1+n3"], [])
    assert (found["exit_status"], found["exclude"]) == (1, [])
    table = csv.DictReader((tmp_path / "fleet/units.csv").read_text().splitlines())
    speeds = {row["name"]: float(row["bus_gb_per_s"]) for row in table}
    assert (speeds["n0+n1"], speeds["n1+n3"]) == pytest.approx((10, 10 / 3), rel=0.01)


def test_bus_bandwidth_counts_the_ranks(check):
    def of_eight(node):
        made = runs(node, noise=0, cost=Cost(reduced_bytes=10**8))
        shape = replace(made[0].spec.shape, replicas=8)
        return [replace(record, spec=replace(record.spec, shape=shape)) for record in made]

    assert "bus bandwidth of 17.5 GB/s" in check([*of_eight("a"), *of_eight("b")]).stdout


def test_a_node_that_is_slow_with_all_partners_is_named(verdict):
    found = verdict(links(lambda pair: "n2" in pair))
    assert (names(found, "slow_nodes"), found["slow_units"]) == (["n2"], [])
    assert found["slow_nodes"][0]["causes"] == ["slow links to n0, n1, n3, n4, n5"]
