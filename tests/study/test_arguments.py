"""`run`, `plan` and `check` read a command line's config the same way."""

import json
import subprocess
import sys

import pytest
from snakemake.cli import parse_args, parse_config
from support.workflows import Workdir

from trainmark.study.arguments import for_snakemake
from trainmark.study.load import load_config

PAIRS = [
    "studies.quick.repeats=2",
    "studies.quick.baseline=null",
    "networks={mine: {source: a.py, args: {width: 64}}}",
    'results=my "résultats"',
]


@pytest.mark.parametrize(
    "typed",
    [
        ["--config", *PAIRS],
        ["-C", *PAIRS],
        [f"--config={PAIRS[0]}", *PAIRS[1:]],
        ["--config", *PAIRS[:2], "-k", "--config", *PAIRS[2:]],
    ],
)
def test_pairs_pass_snakemake_and_keep_their_types(typed):
    given = parse_args(for_snakemake([*typed, "-n"]))[1]
    config = load_config(overrides=parse_config(given.config))
    assert (config.studies["quick"].repeats, config.studies["quick"].baseline) == (2, None)
    assert config.networks["mine"].args == {"width": 64}
    assert (config.results, given.dryrun) == ('my "résultats"', True)


def test_a_users_own_rules_still_see_plain_pairs_and_targets_stay_targets():
    given = parse_args(for_snakemake(["--config", "results=v1.2", "--", "a.b=c"]))[1]
    assert (parse_config(given.config)["results"], given.targets) == ("v1.2", ["a.b=c"])


@pytest.mark.slow
def test_the_three_commands_accept_and_refuse_the_same_files(tmp_path):
    Workdir(tmp_path).configure()
    (tmp_path / "wide.yaml").write_text("devices:\n\xa0\xa0big: {kind: cpu}\n", encoding="utf-16")
    (tmp_path / "empty.yaml").write_text("")
    (tmp_path / "marked.yaml").write_bytes("# café\nresults: out\n".encode("utf-8-sig"))
    (tmp_path / "twice.yaml").write_text("results: a\nresults: b\n")

    def ended(*command):
        everywhere = [sys.executable, "-m", "trainmark"]
        return subprocess.run([*everywhere, *command], cwd=tmp_path, capture_output=True, text=True)

    ended("init")
    good = ["--configfile", "wide.yaml", "empty.yaml", "--configfile", "marked.yaml"]
    good += ["-C", "devices.big.threads=1", "--config", "studies.tiny.grid.device=big"]
    assert json.loads(ended("plan", *good, "--json").stdout)[0]["device"] == "big"
    for command in (["run"], ["check", "--device", "big"]):
        planned = ended(*command, "-n", *good).stdout
        assert ("device=big" in planned, "out/" in planned) == (True, True)
    for command in (["plan"], ["run", "-n"], ["check", "-n"]):
        refused = ended(*command, "--configfile", "twice.yaml")
        assert refused.returncode
        assert "twice.yaml, line 2: duplicate key 'results'" in refused.stderr
