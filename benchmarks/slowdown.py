"""Does `trainmark compare` flag a network that was made to do twice the work?"""

from benchmarks.harness import Bench
from trainmark.analysis.load import load_results
from trainmark.tools.compare.comparison import compare
from trainmark.tools.compare.view import print_text

NETWORK = """
import keras

def build(input_shape, classes):
    blocks = [keras.layers.Dense(784, activation="relu") for _ in range({depth})]
    ends = keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(classes)
    return keras.Sequential([*ends[:2], *blocks, ends[2]])
"""


def run(bench: Bench) -> None:
    folders = []
    for depth in (3, 6):
        (bench.folder / "deep.py").write_text(NETWORK.format(depth=depth))
        grid = {"network": "deep", "device": "cpu", "batch": 256}
        study = bench.configure(
            {"grid": grid, "steps": 20, "repeats": bench.rounds},
            networks={"deep": {"source": "deep.py:build"}},
        )
        bench.snakemake()
        folders.append(study.folder)
    old, new = map(load_results, folders)
    print_text(comparison := compare(old, new, 5.0), folders[1].root, new.manifest)
    status = comparison.exit_status
    print(f"  exit status {status}; a regression is 1: {'met' if status == 1 else 'not met'}")
