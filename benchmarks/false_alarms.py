"""How often a difference is claimed between cells that differ only in their profile's name."""

from itertools import combinations

from benchmarks.harness import Bench
from trainmark.analysis.answer import answers
from trainmark.analysis.load import load_results
from trainmark.analysis.speedup import speedup
from trainmark.analysis.summary import summarise

PROFILES = 24
REPEATS = 3


def run(bench: Bench) -> None:
    devices = {f"twin{number}": {"kind": "cpu"} for number in range(PROFILES)}
    grid = {"network": "mlp", "device": "all", "batch": 32}
    study = bench.configure({"grid": grid, "epochs": 5, "repeats": REPEATS}, devices=devices)
    bench.snakemake()
    results = load_results(study.folder)
    print(f"  the report says: {answers(summarise(results))[0].in_short[0]}")
    # On its own, each pair's plain interval should err once in twenty.
    found = [speedup(*pair) for pair in combinations(results.cells, 2)]
    claims = [comparison.ratio.excludes(1) for comparison in found if comparison]
    share = sum(claims) / len(claims)
    print(
        f"  a difference was claimed in {sum(claims)} of the {len(claims)} pairs of {PROFILES} "
        f"cells ({share:.1%}); at most 1 in 10: {'met' if share <= 0.1 else 'not met'}"
    )
