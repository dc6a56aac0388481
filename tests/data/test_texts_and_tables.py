"""Text, tables and several named arrays, as people save them."""

import json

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
        "Price\nHouses, by price\n\n" + TABLE,
        "price;;\n" + TABLE.replace(",", ";"),
        TABLE.upper(),
        TABLE + TABLE.partition("\n")[0] + "\n# checked\n",
        TABLE + "Total,10,17.75\nSource: a survey\n",
        "Unnamed: 0," + TABLE.replace("\n", "\n7,", 4),
        '"width" , "height" , "price"\n' + TABLE.partition("\n")[2],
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
        (
            "t.csv",
            TABLE.replace("2.5", "n/a"),
            {"target": "price"},
            "line 3: column 'width' has 'n/a'",
        ),
        ("t.csv", TABLE.replace(",9", ""), {"target": "price"}, "line 5: column 'price' has ''"),
        ("t.csv", TABLE.replace(",9", ",9,1"), {"target": "price"}, "line 5 has 4 values"),
        ("t.csv", TABLE.replace("height", "width"), {"target": "price"}, "2 columns are called"),
        ("t.csv", "a,kind\n1,cat\n2,dog\n3,cat\n", {"target": "cat"}, "it has no column 'cat'"),
        ("t.csv", 'a,b\n"So,1\nit,0\n12" disc,1\n', TEXT | {"text": "a"}, "line 2 opens a quote"),
        ("t.txt", "жизнь\nлюди".encode("cp1251"), TEXT, "line 1 is not valid UTF-8"),
        (
            "t.csv",
            'a,b\n"So,1\nit,0\n12",1\nno,0\n',
            TEXT | {"text": "a", "target": "b"},
            "line 2 opens a quote",
        ),
        ("t.txt", b"\x1f\x8b\x08", TEXT, "it is compressed"),
        ("t.jsonl", '{"text": "a"}\n\n{"text": "b}\n', TEXT, "line 3, column 13 is not valid JSON"),
        ("t.jsonl", '{"text": "a"}\n{"prompt": "b"}\n', TEXT, "line 2 has only a prompt"),
        ("t.jsonl", '{"text": "a"}\n"b"\n', TEXT, "line 2 is not an object"),
        ("t.jsonl", '{"text": "\\ud83d"}', TEXT, "line 1 has half of a character"),
        ("t.jsonl", '{"messages": [{"from": "human"}]}', TEXT, "line 1 has a message that lacks"),
        ("t.jsonl", '{"question": "a"}', TEXT, "set `text` to the column that holds it: question"),
        ("t.parquet", TABLE, {"target": "price"}, "cannot be read as a table"),
        ("t.csv", REVIEWS, TEXT, "set `text` to the column that holds it"),
        ("t.csv", REVIEWS.replace("NA", ""), TEXT | {"text": "review"}, "line 3 has nothing"),
        ("t.txt", "some words", {}, "text needs a `tokenizer`"),
        ("t.txt", "some words", TEXT, "it has 10 tokens, and sequence_length is 12"),
        ("t.txt", "some words", TEXT | {"target": "x"}, "it has no column 'x'"),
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
        assert read(f"{encoding}.txt", saved, encoding="cp1252", **TEXT)[0].digest == spec.digest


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


def test_a_mask_that_was_saved_beside_x_reaches_the_network(read, tmp_path):
    ids, labels = np.tril(np.arange(1, 37).reshape(6, 6)), np.arange(6) % 2
    arrays = {"input_ids": ids, "attention_mask": (ids > 0) * 1, "labels": labels}
    np.savez(tmp_path / "a.npz", **arrays)
    spec, found = read("a.npz", test_fraction=0.5)
    assert (spec.inputs, spec.left_out) == (("x", "attention_mask"), ())
    assert all(((found[f"x_{s}"] > 0) == found[f"x1_{s}"]).all() for s in ("train", "test"))
    np.savez(tmp_path / "b.npz", **arrays, x_test=ids, y_test=labels)
    with pytest.raises(UserError, match="its test split has no attention_mask"):
        read("b.npz")
    np.savez(tmp_path / "c.npz", **arrays, token_type_ids=ids % 2)
    with pytest.raises(UserError, match=r"token_type_ids.*`inputs`"):
        read("c.npz")


@pytest.mark.parametrize("slip", ["Café", "café.", "cafe\u0301", "\uff43afé"])
def test_a_class_spelled_in_two_ways_is_refused_unless_it_is_meant(read, slip):
    table = f"size,kind\n1,café\n2,tea\n3,{slip}\n"
    with pytest.raises(UserError, match="Spell them alike, or set classes: 3"):
        read("t.csv", table, target="kind")
    assert sorted(read("t.csv", target="kind", classes=3)[1]["y_train"]) == [0, 1, 2]


def texts_of(arrays):
    rows = zip(arrays["x_train"], arrays["x1_train"], strict=True)
    return [bytes(ids[mask == 1].tolist()).decode() for ids, mask in rows]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Fine, she said', "dull", 'a 7" single is fine', "slow"],
        ['"Fine, she said', "dull", 'it is 7"', "slow"],
        ['"Wow" is all', '"Quoted"', "#1 of all", "slow"],
        ['"never closed', "dull", "---", "slow"],
    ],
)
def test_quotes_between_tabs_are_text_unless_a_spreadsheet_put_them_there(read, texts):
    keys = {"text": "text", "target": "label", "tokenizer": "bytes"}
    bare = "text\tlabel\n" + "".join(f"{text}\t{n}\n" for n, text in enumerate(texts))
    texts_too = [*texts[:3], "two\nlines\twith a tab"]
    quoted = pd.DataFrame({"text": texts_too, "label": range(4)}).to_csv(sep="\t", index=False)
    for name, content, expected in [("a.tsv", bare, texts), ("b.txt", quoted, texts_too)]:
        arrays = read(name, content, **keys)[1]
        assert dict(zip(arrays["y_train"], texts_of(arrays), strict=True)) == dict(
            enumerate(expected)
        )


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        ("870;2,5;0\n1.402;3,5;1", {}, [870, 1402]),
        ("870\t2,5\t0\n1.402\t3,5\t1", {}, [870, 1402]),
        ('870,2.5,0\n"1,402",3.5,1', {}, [870, 1402]),
        ("1.000.000;2;0\n1.402;3;1", {}, [1402, 10**6]),
        ("0.5;2;0\n1.375;3;1", {}, [0.5, 1.375]),
        ("870,2,0\n1.375,3,1", {}, [1.375, 870]),
        ("870;2;0\n1.375;3;1", {"decimal": "point"}, [1.375, 870]),
        ("870;2;0\n1.375;3;1", {"decimal": "comma"}, [870, 1375]),
        ("870;2;0\n1,375;3;1", {"decimal": "comma"}, [1.375, 870]),
        ("870;2;0\n1.375;3;1", {}, None),
        ('870,2,0\n"1,375",3,1', {}, None),
        ("87\t2,5\t0\n1.375\t3,5\t1", {"inputs": ["area"]}, None),
    ],
)
def test_a_thousands_mark_is_told_from_a_decimal_one_or_asked_about(read, rows, keys, expected):
    delimiter = next(mark for mark in ";\t," if mark in rows)
    table = delimiter.join(["area", "price", "kind"]) + f"\n{rows}\n"
    if expected is None:
        with pytest.raises(UserError, match=r"line 3: column 'area' .*`decimal:`"):
            read("t.csv", table, target="kind", **keys)
    else:
        assert sorted(read("t.csv", table, target="kind", **keys)[1]["x_train"][:, 0]) == expected


def test_a_row_of_totals_is_no_sample_and_a_class_of_that_name_is(read):
    table = "kind,size\ngood,1\naverage,2\ngood,3\naverage,4\n"
    assert read("a.csv", table, target="kind")[0].train_samples == 4
    words = "word,kind\nnice,1\n#bad,0\nmean,0\n"
    assert read("w.csv", words, text="word", target="kind", **TEXT)[0].train_samples == 3
    spec, _ = read("b.csv", f"Sizes\n{table}Total,10\n", target="kind")
    assert (spec.train_samples, spec.classes) == (4, 2)
    assert spec.left_out == ("what is above the header on line 2", "line 7 (Total 10)")


def test_a_row_is_kept_although_it_equals_a_header_of_numbers(read):
    assert (
        read("t.csv", "0,1,2\n0,1,2\n0,-1,2\n5,5,1\n", target="2", classes=0)[0].train_samples == 3
    )


def test_excels_unicode_text_is_a_table(read):
    saved = TABLE.replace(",", "\t").encode("utf-16")
    keys = {"target": "price", "classes": 0}
    assert read("t.txt", saved, **keys)[0].digest == read("t.csv", TABLE, **keys)[0].digest


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


PAIRS = [("Où?", "Ici."), ("A\u2028B?", '"No" {x}')]
CHATS = {
    "messages": lambda q, a: {"id": 1, "messages": chat(q, a)},
    "a prompt and a completion": lambda q, a: {"prompt": f"{q}\n", "completion": a},
    "both as messages": lambda q, a: {"prompt": chat(q, a)[:1], "completion": chat(q, a)[1:]},
    "parts": lambda q, a: {"messages": chat(*([{"type": "text", "text": t}] for t in (q, a)))},
    "text": lambda q, a: {"Text": f"{q}\n{a}"},
}


@pytest.mark.parametrize("form", CHATS)
def test_chat_data_gives_its_words_and_none_of_its_syntax(read, tmp_path, form):
    records = [CHATS[form](*pair) for pair in PAIRS]
    pd.DataFrame(records).to_parquet(tmp_path / "chat.parquet")
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\r\n" for record in records)
    files = {"a.jsonl": lines, "a.txt": lines, "a.json": json.dumps(records, indent=1)}
    for name, content in (files | {"chat.parquet": None}).items():
        found = texts_of(read(name, content, tokenizer="bytes")[1])
        assert sorted(found) == sorted(f"{q}\n{a}" for q, a in PAIRS)


@pytest.mark.slow
def test_messages_go_through_the_tokenizers_chat_template(read, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "user", "assistant", "ping", "pong"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>")
    made.chat_template = "<s>{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"
    made.chat_template += "{% if add_generation_prompt %} assistant{% endif %}"
    made.save_pretrained(tmp_path / "words")
    line = json.dumps({"messages": chat("ping", "pong")})
    arrays = read("c.jsonl", line, tokenizer=str(tmp_path / "words"), sequence_length=6)[1]
    assert arrays["x_train"].tolist() == [[1, 2, 4, 3, 5]]
    assert arrays["y_train"].tolist() == [[-100, -100, -100, -100, 5]]


def test_what_an_older_reader_prepared_is_read_again(read, monkeypatch):
    keys = {"target": "price", "classes": 0}
    right = read("t.csv", TABLE, **keys)[0]
    with monkeypatch.context() as older:
        older.setattr(datasets, "_READERS", 0)
        older.setattr("trainmark.data.tables.numbers_in", lambda _, column: np.ones(len(column)))
        wrong = read("u.csv", TABLE, **keys)[0]
    assert read("u.csv", **keys)[0].digest == right.digest != wrong.digest
