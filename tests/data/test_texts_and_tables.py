"""Text, tables and several named arrays, as people save them."""

import numpy as np
import pandas as pd
import pytest

from trainmark.data import datasets
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError

TABLE = "width,height,price\n1.5,2,3.25\n2.5,1,4\n0.5,3,1.5\n4,4,9\n"
REVIEWS = 'review,label\n"fine, très bien",good\nNA,bad\n"two\nlines",good\n'
TEXT = {"tokenizer": "bytes", "sequence_length": 12}


@pytest.fixture
def read(tmp_path):
    def arrays(name, content=None, **keys):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        entry = Dataset(path=str(tmp_path / name), **{"test_fraction": 0} | keys)
        spec = datasets.describe("mine", entry, tmp_path / "cache")
        folder = datasets.prepare("mine", entry, tmp_path / "cache")
        return spec, {file.stem: np.load(file) for file in folder.glob("*.npy")}

    return arrays


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", " , ") + ",,\n\n",
        TABLE.replace("\n", ",\n"),
    ],
)
def test_a_table_is_the_same_however_it_was_saved(read, tmp_path, saved):
    clean, arrays = read("clean.csv", TABLE, target="price", classes=0)
    rows = sorted(np.column_stack([arrays["x_train"], arrays["y_train"]]).tolist())
    assert rows == [[0.5, 3, 1.5], [1.5, 2, 3.25], [2.5, 1, 4], [4, 4, 9]]
    assert read("saved.csv", saved, target="price", classes=0)[0].digest == clean.digest
    pd.read_csv(tmp_path / "clean.csv").to_parquet(tmp_path / "table.parquet")
    assert read("table.parquet", target="price", classes=0)[0].digest == clean.digest


def test_columns_that_are_not_used_are_named(read):
    spec, _ = read("table.csv", TABLE, target="price", inputs=["height"], classes=0)
    assert (spec.input_shape, spec.left_out) == ((1,), ("column width",))


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("t.csv", TABLE, {}, "set `target` to the column to predict: width, height, price"),
        ("t.csv", TABLE, {"target": "prize"}, "no column 'prize'. Did you mean 'price'?"),
        ("t.csv", TABLE.replace("2.5", "n/a"), {"target": "price"}, "'width' has 'n/a' in row 2"),
        ("t.csv", TABLE.replace(",9", ""), {"target": "price"}, "'price' has '' in row 4"),
        ("t.csv", TABLE.replace(",9", ",9,1"), {"target": "price"}, "Expected 3 fields in line 5"),
        ("t.csv", TABLE.replace("height", "width"), {"target": "price"}, "two columns are named"),
        ("t.parquet", TABLE, {"target": "price"}, "cannot be read as a table"),
        ("t.csv", REVIEWS, TEXT, "set `text` to the column that holds it"),
        ("t.csv", REVIEWS.replace("NA", ""), TEXT | {"text": "review"}, "is empty in row 2"),
        ("t.txt", "some words", {}, "text needs a `tokenizer`"),
        ("t.txt", "some words", TEXT, "it has 10 tokens, and sequence_length is 12"),
        ("t.txt", "some words", TEXT | {"target": "x"}, "only CSV and Parquet files have"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, keys, message):
    with pytest.raises(UserError) as raised:
        read(name, content, **keys)
    assert message in str(raised.value)


def test_a_text_is_cut_into_rows_whatever_its_line_ends_and_encoding(read):
    text = "Zoë counts:\none, two, three,\nfour and five."
    spec, arrays = read("a.txt", text, **TEXT)
    rows = [text.encode()[start : start + 12] for start in (0, 12, 24)]
    assert sorted(bytes(row.tolist()) for row in arrays["x_train"]) == sorted(rows)
    for encoding in ("utf-16", "cp1252", "utf-8-sig"):
        saved = f"{text}\n".replace("\n", "\r\n").encode(encoding)
        assert read(f"{encoding}.txt", saved, **TEXT)[0].digest == spec.digest


def test_a_column_of_text_is_padded_and_what_is_cut_is_counted(read):
    spec, arrays = read("r.csv", REVIEWS, text="review", target="label", **TEXT)
    rows = zip(arrays["x_train"], arrays["x1_train"], arrays["y_train"], strict=True)
    found = {bytes(ids[mask == 1].tolist()).decode(): label for ids, mask, label in rows}
    assert found == {"fine, très ": 1, "NA": 0, "two\nlines": 1}
    assert spec.inputs == ("input_ids", "attention_mask")
    assert spec.left_out == ("the end of 1 text of over 12 tokens",)


def test_named_arrays_stay_aligned_through_the_split(read, tmp_path):
    number = np.arange(20)
    np.savez(tmp_path / "t.npz", a=number * 1.0, b=np.c_[number, number], y=number % 2, z=number)
    spec, arrays = read("t.npz", inputs=["a", "b"], target="y", test_fraction=0.25)
    assert (spec.train_samples, spec.classes, spec.left_out) == (15, 2, ("z",))
    for split in ("train", "test"):
        a, b, y = (arrays[f"{name}_{split}"] for name in ("x", "x1", "y"))
        assert (a[:, 0] == b[:, 1]).all()
        assert (b[:, 0] % 2 == y).all()
    with pytest.raises(UserError, match="it has no array 'c'"):
        read("t.npz", inputs=["a", "c"])


@pytest.mark.parametrize("slip", ["Café", "café.", "cafe\u0301", "\uff43afé"])
def test_a_class_spelled_in_two_ways_is_refused_unless_it_is_meant(read, slip):
    table = f"size,kind\n1,café\n2,tea\n3,{slip}\n"
    with pytest.raises(UserError, match="Spell them alike, or set classes: 3"):
        read("t.csv", table, target="kind")
    assert sorted(read("t.csv", target="kind", classes=3)[1]["y_train"]) == [0, 1, 2]
