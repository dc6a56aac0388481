"""Hypothesis strategies for specs and records."""

from hypothesis import strategies as st

from trainmark.records.record import Cost, Evidence, History, Record, Timing
from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, Optimizer, RunSpec, Shape, Training

small = st.integers(1, 2)
numbers = st.floats(allow_nan=False, allow_infinity=False)

specs = st.builds(
    RunSpec,
    cell=st.builds(Cell, st.just("mlp"), st.just("cpu"), small, jit=st.booleans()),
    shape=st.builds(Shape, st.sampled_from(["cpu", "tpu"]), st.none() | small),
    data=st.builds(DataSpec, st.just("d"), st.sampled_from("ab"), st.tuples(small), *[small] * 3),
    training=st.builds(
        Training,
        st.builds(Optimizer, drop_after=st.lists(small, max_size=1).map(tuple)),
        epochs=small,
    ),
    seed=small,
    repeat=small,
)


def _columns(length):
    scores = st.lists(st.none() | numbers, min_size=length, max_size=length)
    return st.builds(History, st.just([1] * length), *[scores] * 6)


records = st.builds(
    Record,
    status=st.sampled_from(["ok", "failed", "diverged"]),
    spec=specs,
    reason=st.text(),
    warnings=st.lists(st.text(), max_size=2),
    cost=st.builds(Cost, st.none() | st.integers(0, 2**40)),
    evidence=st.none() | st.builds(Evidence, top_ops=st.dictionaries(st.text(), numbers)),
    timing=st.lists(st.floats(1e-9, 1e9)).map(
        lambda seconds: Timing(window_steps=[3] * len(seconds), window_s=seconds)
    ),
    history=st.integers(0, 3).flatmap(_columns),
)
