import pytest
from snakemake.cli import parse_config

from trainmark.study.arguments import for_snakemake
from trainmark.study.load import load_config

PAIRS = [
    "studies.quick.repeats=2",
    "studies.quick.baseline=null",
    "networks.mine={source: a.py, args: {width: 64}}",
    'results=my "résultats"',
]


@pytest.mark.parametrize(
    "typed", [["--config", *PAIRS], ["-C", *PAIRS], [f"--config={PAIRS[0]}", *PAIRS[1:]]]
)
def test_dotted_keys_pass_snakemake_and_keep_their_types(typed):
    _, *pairs, last = for_snakemake([*typed, "-n"])
    config = load_config(overrides=parse_config(pairs))
    assert (config.studies["quick"].repeats, config.studies["quick"].baseline) == (2, None)
    assert config.networks["mine"].args == {"width": 64}
    assert (config.results, last) == ('my "résultats"', "-n")


def test_other_arguments_stay_as_they_are():
    words = ["--configfile", "a.yaml", "--config", "results=v1.2", "--", "a.b=c"]
    assert for_snakemake(words) == words
