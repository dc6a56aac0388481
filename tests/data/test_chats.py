"""The tokens of chat data that carry a loss, packing, and files that are read in parts."""

import json
import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from trainmark.data import datasets, store, tables
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError

TALK = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi")]
TALK += [("user", "Où?"), ("assistant", "Ici.")]
MESSAGES = [{"role": role, "content": content} for role, content in TALK]


@pytest.fixture
def read(tmp_path):
    def arrays(records, name="chat.jsonl", **keys):
        if name.endswith(".parquet"):
            pd.DataFrame(records).to_parquet(tmp_path / name)
        else:
            lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
            (tmp_path / name).write_text("\n".join(lines))
        keys = {"test_fraction": 0, "tokenizer": "bytes"} | keys
        entry = Dataset(path=str(tmp_path / name), **keys)
        folder = datasets.prepare("mine", entry, tmp_path / "cache")
        found = {f.stem[:-6]: np.load(f, mmap_mode="r") for f in folder.glob("*_train.npy")}
        return datasets.describe("mine", entry, tmp_path / "cache"), found

    return arrays


def shown(row):
    return bytes(ord("_") if token < 0 or token > 255 else token for token in row.tolist()).decode()


@pytest.mark.parametrize(
    ("record", "labels"),
    [
        ({"prompt": "2+2=", "completion": " 4"}, "____ 4"),
        ({"messages": MESSAGES}, "_____________Hi______Ici."),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, "_____________________Ici."),
    ],
)
@pytest.mark.parametrize("name", ["chat.jsonl", "chat.parquet"])
def test_only_the_answers_carry_a_loss_unless_all_is_asked_for(read, name, record, labels):
    assert shown(read([record], name)[1]["y"][0]) == labels
    assert read([record], name, loss_on="all")[1]["y"].ndim == 1


THINKS = "{% if loop.last and m.role == 'assistant' %}~{% endif %}"
MARKED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
MARKED += "{% else %}{{ m.content }}{% endif %}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turn", "learnt"),
    [
        ("{{ m.content }}", "Hi|Ici.|"),
        (THINKS + "{{ m.content }}", "Hi|~Ici.|"),
        (MARKED, "HiIci."),
    ],
)
def test_answers_are_found_in_what_a_template_writes(read, tmp_path, turn, learnt):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = {chr(number): number for number in range(256)}
    made = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    made.chat_template = "{% for m in messages %}<{{ m.role }}>" + turn + "|{% endfor %}"
    made.chat_template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    made.save_pretrained(tmp_path / "letters")
    labels = read([{"messages": MESSAGES}], tokenizer=str(tmp_path / "letters"))[1]["y"][0]
    assert shown(labels).replace("_", "") == learnt


def test_a_sample_whose_answer_is_cut_off_is_left_out_and_counted(read):
    records = [{"prompt": "?" * n, "completion": "yes"} for n in (2, 6, 8)]
    spec, arrays = read(records, sequence_length=8)
    assert sorted(map(shown, arrays["y"])) == ["______ye", "__yes___"]
    assert spec.left_out == (
        "the end of 1 text of over 8 tokens",
        "1 sample with no answer in the first 8 tokens",
    )
    with pytest.raises(UserError, match="no answer begins within 2 tokens"):
        read(records, sequence_length=2)


def test_an_encoder_gets_the_prompt_and_a_decoder_the_last_answer(read):
    records = [{"prompt": "one", "completion": "eins"}, {"messages": MESSAGES[1:]}]
    arrays = read(records, target_length=4)[1]
    pairs = sorted(zip(map(shown, arrays["x"]), map(shown, arrays["y"]), strict=True))
    assert pairs == [("Hi\nHi\nOù?", "Ici."), ("one_______", "eins")]
    with pytest.raises(UserError, match="line 1 has only a text"):
        read([{"text": "one"}], target_length=4)


def test_packing_keeps_each_document_whole_and_wastes_little(read):
    choose = random.Random(0)
    texts = [f"{n}:" + "x" * choose.randint(1, 40) for n in range(300)]
    arrays = read([{"text": text} for text in texts], packing=True, sequence_length=64)[1]
    real = arrays["x1"] == 1
    starts = np.flatnonzero(arrays["x2"][real] == 0)[1:]
    assert sorted(map(shown, np.split(arrays["x"][real], starts))) == sorted(texts)
    assert ((arrays["y"] == arrays["x"]) == (real & (arrays["x2"] > 0))).all()
    assert real.mean() > 0.97


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [}', "line 30, column 15 is not valid JSON"),
        ('{"messages": [', "line 30"),
        ({"messages": MESSAGES[:2]}, "line 30 has no answer to learn"),
        ({"question": "Why?"}, "line 30 has no"),
    ],
)
def test_a_bad_line_is_named_in_whichever_part_it_lies(read, monkeypatch, line, message):
    monkeypatch.setattr(tables, "_BYTES_AT_ONCE", 500)
    with pytest.raises(UserError, match=message):
        read([*[{"messages": MESSAGES}] * 28, "", line])


def test_a_bad_row_of_parquet_is_named_beyond_its_first_part(read):
    records = [{"prompt": "a", "completion": "b"}] * 1500 + [{"prompt": "a"}]
    with pytest.raises(UserError, match="row 1501 has only a prompt"):
        read(records, "chat.parquet")


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BYTES_AT_ONCE", 2**14)
    monkeypatch.setattr(store, "PIECE_VALUES", 2**14)

    def peak(lines):
        line = json.dumps({"prompt": "?" * 1000, "completion": "!" * 1000})
        (path := tmp_path / f"{lines}.jsonl").write_text(f"{line}\n" * lines)
        entry = Dataset(path=str(path), tokenizer="bytes", sequence_length=2048)
        tracemalloc.start()
        datasets.prepare("mine", entry, tmp_path / "cache")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # which imports the readers
    assert peak(1000) < (tmp_path / "1000.jsonl").stat().st_size / 2
