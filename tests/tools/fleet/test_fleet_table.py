import csv
import json
import random
from pathlib import Path

import pytest
from typer.testing import CliRunner

from trainmark.cli import app

COLUMNS = ["--node", "node", "--unit", "gpu", "--time", "ms"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(slow=(), nodes=12, runs=2, noise=0.005, names=None):
    """`slow` maps a node, or a node and a GPU, to its factor."""
    draw, slow = random.Random(0), dict(slow)
    return [
        {"node": node, "gpu": gpu, "ms": round(100 * factor * draw.lognormvariate(0, noise), 2)}
        for node in names or [f"n{n}" for n in range(nodes)]
        for gpu in range(4)
        for factor in [slow.get(node) or slow.get((node, gpu), 1)] * runs
    ]


def write(table, **dialect):
    with Path("site.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, table[0], **dialect)
        writer.writeheader()
        writer.writerows(table)


def command(*options):
    return CliRunner().invoke(app, ["fleet", "site.csv", *options])


def verdict(table, *options):
    write(table)
    done = command(*(options or COLUMNS), "--json")
    found = json.loads(done.stdout)
    assert found["exit_status"] == done.exit_code
    return found


def names(found, key):
    return [each["name"] for each in found[key]]


def written(name):
    return Path("site-fleet", name).read_text()


def test_a_slow_node_is_told_from_one_slow_gpu():
    found = verdict(rows({"n10": 1.5, ("n2", 3): 1.2}))
    assert (names(found, "slow_nodes"), names(found, "slow_units")) == (["n10"], ["n2:3"])
    [node] = found["slow_nodes"]
    assert 1.45 < node["ratio_low"] < node["ratio"] < node["ratio_high"] < 1.55
    assert found["exit_status"] == 1
    assert written("exclude.txt") == "n2,n10\n"
    assert json.loads(written("fleet.json")) == found
    table = list(csv.DictReader(written("units.csv").splitlines()))
    assert [row["verdict"] for row in table].count("slow") == 5
    assert "Slow node n10 takes 1." in command(*COLUMNS).stdout


def test_a_node_stands_out_although_none_of_its_gpus_does():
    found = verdict(rows({"n3": 1.12}, nodes=100, runs=1, noise=0.04))
    table = csv.DictReader(written("units.csv").splitlines())
    assert sum(row["verdict"] == "slow" for row in table if row["node"] == "n3") < 2
    assert names(found, "slow_nodes") == ["n3"]


def test_a_healthy_fleet_passes_and_empties_the_host_list():
    verdict(rows({"n1": 2}))
    assert verdict(rows())["exit_status"] == 0
    assert written("exclude.txt") == ""


def test_noisy_data_cannot_tell():
    found = verdict(rows(noise=0.2))
    assert (found["exit_status"], found["slow_units"], found["slow_nodes"]) == (3, [], [])


def test_the_threshold_decides():
    table = rows({"n1": 1.2})
    assert verdict(table, *COLUMNS, "--threshold", "30")["exit_status"] == 0


def test_a_low_rate_is_slow_and_node_columns_join():
    table = [row | {"rack": "007", "rate": 1000 / row["ms"]} for row in rows({"n4": 1.5})]
    found = verdict(table, "--node", "rack,node", "--unit", "gpu", "--rate", "rate")
    assert names(found, "slow_nodes") == ["007-n4"]
    assert found["slow_nodes"][0]["ratio"] == pytest.approx(1.5, rel=0.02)


def test_whole_nodes_can_be_the_units():
    found = verdict(rows({"n4": 1.5}), "--node", "node", "--unit", "node", "--time", "ms")
    assert (names(found, "slow_nodes"), found["slow_units"]) == (["n4"], [])


@pytest.mark.parametrize(
    ("header", "models", "options"),
    [
        ("gpu_model", ("old", "new"), []),
        ("what", ("Tesla V100-SXM2-16GB", "H100"), []),
        ("gres", ("v100", "a100"), []),
        ("batch_size", ("64", "32"), []),
        ("partition", ("old", "new"), ["--model", "partition"]),
    ],
)
def test_each_model_is_compared_with_its_own(header, models, options):
    older = dict.fromkeys(["n0", "n1", "n2", "n3"], 2)
    table = rows(older | {"n9": 1.3})
    table = [row | {header: models[row["node"] not in older]} for row in table]
    found = verdict(table, *COLUMNS, *options)
    assert names(found, "slow_nodes") == ["n9"]
    assert names(found, "groups") == list(models)


@pytest.mark.parametrize("form", ["gpu:{}:4(S:0-1)", "ib,{},nvme", "gpu-{}"])
def test_a_card_is_found_within_a_longer_value(form):
    older = dict.fromkeys(["n0", "n1", "n2"], 1.6)
    table = rows(older | {"n8": 1.3, "n9": 1.3})
    table = [row | {"x": form.format("v100" if row["node"] in older else "a100")} for row in table]
    assert verdict(table)["exclude"] == ["n8", "n9"]


def test_a_card_that_is_written_in_two_ways_may_be_two_models():
    table = rows({"n0": 1.2, "n1": 1.2})
    table = [row | {"gres": f"gpu:a100_{40 if row['ms'] > 110 else 80}:4"} for row in table]
    assert verdict(table)["exclude"] == []


@pytest.mark.parametrize("others", [2, 3, 6, 9])
@pytest.mark.parametrize("factor", [1.1, 2])
def test_nodes_that_agree_on_a_second_speed_are_asked_about(others, factor):
    table = [row | {"model": "resnet"} for row in rows({f"n{n}": factor for n in range(others)})]
    found = verdict(table)
    assert (found["exit_status"], found["slow_nodes"], written("exclude.txt")) == (3, [], "")
    assert "--model COL" in command(*COLUMNS).stdout


def test_nodes_of_a_second_speed_are_slow_once_the_cards_are_known_to_be_alike():
    table = rows({"n1": 1.6, "n2": 1.6})
    assert verdict(table, *COLUMNS, "--same-model")["exclude"] == ["n1", "n2"]
    assert verdict([row | {"gpu_name": "Ours"} for row in table])["exclude"] == ["n1", "n2"]


def test_a_few_nodes_of_a_second_speed_are_named_and_not_excluded():
    found = verdict(rows({"n1": 1.6, "n2": 1.6, "n3": 2.5, ("n4", 0): 1.6}, nodes=60))
    assert sorted(names(found, "slow_nodes")) == names(found, "not_excluded") == ["n1", "n2", "n3"]
    assert found["exclude"] == ["n4"]
    assert "Not excluded: n1, n2, n3" in written("fleet.html")


def test_a_slow_gpu_is_found_at_either_speed():
    slow = {"n0": 1.6, "n1": 1.6, "n7": 0, ("n7", 1): 1.2} | {("n2", n): 1.6 for n in range(3)}
    assert verdict(rows(slow | {("n2", 3): 2.4}))["exclude"] == ["n2", "n7"]


def test_nodes_that_each_hold_two_models_are_not_excluded():
    found = verdict(rows({(f"n{n}", 3): 1.6 for n in range(12)}))
    assert (found["exit_status"], found["exclude"]) == (3, [])


def test_one_slow_run_names_a_gpu_and_does_not_exclude_its_node():
    found = verdict(rows({("n1", 0): 1.5, "n2": 2}, runs=1))
    assert (names(found, "slow_units"), names(found, "not_excluded")) == (["n1:0"], ["n1"])
    assert found["exclude"] == ["n2"]


@pytest.mark.parametrize(
    "line",
    ["Total,48,{sum}", "Sum,,{sum}", ",Grand Total,{sum}", "Yhteensä,x,{sum}", ",,{sum}",
     "n1,total,800", "n1 Total,4,800", "Mean,4,104\nMax,3,151"],
)  # fmt: skip
def test_totals_are_left_out(line):
    table = rows({"n1": 1.5}, names=["max", "total", *(f"n{n}" for n in range(10))])
    expected = verdict(table)
    with Path("site.csv").open("a") as stream:
        stream.write(line.format(sum=round(sum(row["ms"] for row in table))) + "\n")
    found = json.loads(command(*COLUMNS, "--json").stdout)
    assert found.pop("notes")[0].startswith("Lines with totals or means are left out: 98")
    assert expected.items() >= found.items()
    assert found["ok_units"] == 44


def test_times_may_have_units_and_the_file_a_code_page():
    text = "Узлы\nnode,gpu,ms\na,0,01:40\nb,0,100 s\nB,0.0,0:01:40\nc,0,1m40s\n"
    Path("site.csv").write_text(text, encoding="cp1251")
    assert "line 1 is not valid UTF-8" in command(*COLUMNS).stderr
    [group] = json.loads(command(*COLUMNS, "--encoding", "cp1251", "--json").stdout)["groups"]
    assert (group["units"], group["centre"]) == (3, pytest.approx(100))


def test_sensor_columns_give_the_likely_cause():
    def sensors(slow):
        return {
            "clocks.sm [MHz]": "900 MHz" if slow else "1530 MHz",
            "temp": 88 if slow else 60,
            "power_limit": 300,
            "driver": "535.10" if slow else "550.54",
        }

    table = [row | sensors(row["ms"] > 120) for row in rows({("n1", 0): 1.5})]
    assert verdict(table)["slow_units"][0]["causes"] == [
        "clock of 900 MHz, where others have 1530 MHz",
        "heat of 88 °C, where others have 60 °C",
        "driver 535.10, where others have 550.54",
    ]


def test_a_unit_without_a_value_is_listed_and_not_counted_as_ok():
    found = verdict([*rows(), {"node": "n99", "gpu": 0, "ms": ""}])
    assert (names(found, "not_measured"), found["ok_units"]) == (["n99:0"], 48)
    assert "left out: 98." in found["notes"][0]


def test_names_stay_text():
    odd = ["<script>x</script>", "=1+1", "a,b", "$(id)", "n[1-9]", "\x1b[2Jz", "007", "1e3", "NA"]
    table = rows(dict.fromkeys(odd, 2), names=[*odd, *(f"n{n}" for n in range(12))])
    found = verdict(table, *COLUMNS, "--same-model")
    assert sorted(names(found, "slow_nodes")) == sorted(odd)
    assert sorted(written("exclude.txt").strip().split(",")) == ["007", "1e3", "NA"]
    assert sum("is not a host name" in note for note in found["notes"]) == 6
    assert "<script>" not in written("fleet.html")
    assert "&lt;script&gt;x" in written("fleet.html")
    assert "'=1+1" in {row["node"] for row in csv.DictReader(written("units.csv").splitlines())}
    assert "\x1b" not in command(*COLUMNS).stdout


def test_a_spreadsheets_export_reads_the_same():
    table = rows({"n1": 1.5})
    expected = verdict(table)
    write([row | {"ms": str(row["ms"]).replace(".", ",")} for row in table], delimiter=";")
    text = Path("site.csv").read_text().replace("node;gpu;ms", "Node;GPU;ms")
    Path("site.csv").write_text(f"Timings in May\n\n{text};;\n", encoding="utf-16")
    assert json.loads(command(*COLUMNS, "--json").stdout) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("node,gpu,msec\na,0,1\n", COLUMNS, "no column 'ms'. Did you mean 'msec'?"),
        ("node,gpu,ms\na,0,1\na,0,2\n", COLUMNS, "only one unit, a:0"),
        ("node,gpu,ms\n", COLUMNS, "no rows"),
        ("", COLUMNS, "empty"),
        ("node,gpu,ms\na,0,1\nb,0,fast\n", COLUMNS, "line 3: ms is 'fast', not a number"),
        ("node,gpu,ms\na,0,1\nb,0,0\n", COLUMNS, "line 3: ms is '0', but must be above 0"),
        ("node,gpu,ms\na,0,1\n,0,1\n", COLUMNS, "line 3 has no node"),
        ("node,gpu,ms\na,0,1,5\n", COLUMNS, "line 2 has 4 values"),
        ("node,gpu,ms,ms\na,0,1,5\n", COLUMNS, "2 columns are called 'ms'"),
        ('node,gpu,ms\n"a,0,1\nb,0,1\n', COLUMNS, "line 2 opens a quote"),
        ("node;gpu;ms\na;0;987\nb;0;1,012\n", COLUMNS, "Add --decimal"),
        ("node;gpu;ms\na;0;987\nb;0;1.012\n", COLUMNS, "Add --decimal"),
        ("node,gpu,ms\na,0,1.5 s\nb,0,900\n", COLUMNS, "Give all times a unit, or none"),
        ("node,gpu,ms\na,0,1\n", COLUMNS[:4], "one of --time and --rate"),
        ("node,gpu,ms\na,0,1\n", [*COLUMNS, "--rate", "ms"], "one of --time and --rate"),
        ("node,gpu,ms\na,0,1\nb,0,1\n", [*COLUMNS, "--threshold", "nan"], "above 0"),
    ],
)
def test_bad_input_names_its_cause(text, options, message):
    Path("site.csv").write_text(text)
    done = command(*options)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert not Path("site-fleet").exists()


def test_the_decimal_mark_can_be_stated():
    Path("site.csv").write_text("node;gpu;ms\na;0;987\nb;0;1.012\nc;0;1.001\n")
    found = json.loads(command(*COLUMNS, "--decimal", "comma", "--json").stdout)
    assert found["groups"][0]["centre"] == pytest.approx(1001)


def test_a_users_files_are_not_overwritten():
    write(rows())
    Path("exclude.txt").write_text("mine")
    done = command(*COLUMNS, "--into", ".")
    assert (done.exit_code, Path("exclude.txt").read_text()) == (2, "mine")
    assert "exclude.txt would be overwritten" in done.stderr


def test_its_own_table_is_not_overwritten_when_it_is_the_input():
    verdict(rows())
    options = ["--node=node", "--unit=name", "--time=value", "--into=site-fleet"]
    done = CliRunner().invoke(app, ["fleet", "site-fleet/units.csv", *options])
    assert "units.csv would be overwritten" in done.stderr
