import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.spec.cell import Cell, baseline_of
from trainmark.study.config import Device, StudyConfig
from trainmark.study.grid import expand

DEVICES = {"cpu": Device(kind="cpu"), "gpu": Device(kind="gpu"), "tpu": Device(kind="tpu")}
VALUES = {
    "network": ["mlp", "gru"],
    "device": ["cpu", "gpu"],
    "batch": [8, 16, 32],
    "framework": ["tensorflow", "torch"],
    "precision": ["float32", "mixed_float16"],
    "jit": [False, True],
    "loop": ["tuned", "fit"],
}
grids = st.fixed_dictionaries(
    {axis: st.lists(st.sampled_from(values), min_size=1) for axis, values in VALUES.items()}
)


def cells(grid, **keys):
    study = StudyConfig.model_validate({"dataset": "d", "steps": 1, "grid": grid, **keys})
    return expand(study, DEVICES, VALUES["network"]).cells


@settings(derandomize=True, deadline=None)
@given(grids)
def test_a_grid_has_each_combination_once_under_its_own_name(grid):
    expanded = cells(grid)
    assert len(expanded) == math.prod(len(set(values)) for values in grid.values())
    assert len({cell.name for cell in expanded}) == len(expanded)


@settings(derandomize=True, deadline=None)
@given(grids)
def test_exclude_removes_just_what_it_matches(grid):
    grid["batch"] = [8, 16]
    rule = {"batch": 8, "network": grid["network"][0]}
    removed = set(cells(grid)) - set(cells(grid, exclude=[rule]))
    assert removed == {c for c in cells(grid) if (c.batch, c.network) == (8, rule["network"])}


@pytest.mark.parametrize("forced", [{"device": "tpu"}, {"framework": "jax"}])
def test_jax_and_tpus_always_compile(forced):
    grid = {"network": "mlp", "device": "cpu", "batch": 8, "jit": [False, True]} | forced
    assert [cell.jit for cell in cells(grid)] == [True]


def test_a_cell_that_must_compile_is_compared_with_the_uncompiled_baseline():
    gpu, tpu = Cell("mlp", "gpu", 8), Cell("mlp", "tpu", 8, jit=True)
    assert baseline_of(tpu, {"device": "gpu"}, {gpu, tpu}, jit_forced=True) == gpu
    assert baseline_of(tpu, {"device": "gpu"}, {gpu, tpu}, jit_forced=False) is None


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("quick", 6),
        ("check", 10),
        ("gpu-vs-tpu", 26),
        ("gru-strategy", 16),
        ("lstm-kernels", 18),
        ("xla-scaling", 8),
        ("frameworks", 18),
    ],
)
def test_the_built_in_studies_have_their_cells(resolve, name, count):
    assert len(resolve(run=name).specs) == count


def test_the_rate_follows_the_batch_and_drops_after_epochs_50_and_80(resolve):
    optimizer = resolve(run="gpu-vs-tpu").specs[0].training.optimizer
    rates = [optimizer.rate(256, epoch) for epoch in (1, 50, 51, 80, 81, 100)]
    assert rates == pytest.approx([0.2, 0.2, 0.02, 0.02, 0.002, 0.002])
