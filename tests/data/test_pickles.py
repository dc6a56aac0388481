import datetime
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.parsing.pickles import load_plain
from trainmark.spec.errors import UserError

seeded = settings(derandomize=True, deadline=None, database=None)
plain = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5) | st.datetimes(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@seeded
@given(plain, st.integers(0, 5))
def test_plain_data_comes_back_unchanged(value, protocol):
    assert load_plain(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_values_are_read_under_every_protocol(protocol):
    table = np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3))
    loaded = load_plain(pickle.dumps([np.float32(0.1), np.int64(3), table], protocol))
    assert loaded[:2] == [0.1, 3]
    assert loaded[2].tolist() == table.tolist()


def test_no_code_runs(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    with pytest.raises(UserError, match=r"asks for _?io\.open"):
        load_plain(pickle.dumps({"loss": Writes()}))
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(np.array([{}], object)),
        b"cnumpy\nndarray\n(K\x01\x85U\x01OtR.",
        b"\x80\x04" + pickle.BINBYTES8 + struct.pack("<Q", 10**12) + b".",
        b"N" + pickle.LONG_BINPUT + struct.pack("<I", 2**31) + b".",
    ],
    ids=["objects", "a bare array", "a huge length", "a huge memo"],
)
def test_objects_and_absurd_sizes_are_refused(content):
    with pytest.raises(UserError, match=r"not of numbers|damaged"):
        load_plain(content)


def test_every_cut_is_named():
    content = pickle.dumps({"loss": [np.float32(1)], "train_end": datetime.datetime(2019, 1, 2)})
    for length in range(len(content)):
        with pytest.raises(UserError, match="cut short"):
            load_plain(content[:length])
