"""Small PyTorch modules and texts, as users write them."""

import json
import random

from trainmark.sections import Dataset

NORMALIZED = """
from torch import nn
def build(shape, classes):
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(2)]
    head = [nn.Dropout(0.2), nn.Linear(16, classes)]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16), *blocks, *head)
"""
BAG = """
from torch import nn
def build(shape, classes, sparse=True):
    return nn.Sequential(nn.EmbeddingBag(50, 8, sparse=sparse), nn.Linear(8, classes))
"""
WORDS = ["the", "cat", "a", "dog", "sat", "ran", "on", "under", "mat", "rug", "and", "slowly"]


def corpus(folder, length=16):
    words = random.Random(0).choices(WORDS, k=600)
    (path := folder / "corpus.txt").write_text(" ".join(words))
    return Dataset(path=str(path), tokenizer="bytes", sequence_length=length)


def reviews(folder, **settings):
    """Of several lengths. Their first word tells the class."""
    choose = random.Random(0)
    rows = [
        (word, " ".join(choose.choices(WORDS, k=choose.randint(0, 3))))
        for word in ["good", "awful"] * 60
    ]
    lines = ["review,label", *(f"{word} {rest},{word}" for word, rest in rows)]
    (path := folder / "reviews.csv").write_text("\n".join(lines))
    keys = {"text": "review", "target": "label", "tokenizer": "bytes", "sequence_length": 24}
    return Dataset(path=str(path), **keys | settings)


def from_transformers(folder, kind, task, **args):
    """The settings of a job whose model has a tiny config of this kind."""
    (model := folder / kind).mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps({"model_type": kind}))
    sizes = {
        "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 32},
        "distilbert": {"n_layers": 2, "dim": 16, "n_heads": 2, "hidden_dim": 32},
        "lfm2": {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
        | {"num_key_value_heads": 2, "intermediate_size": 32, "full_attn_idxs": [1]},
    }
    definition = {
        "library": "transformers",
        "task": task,
        "args": sizes[kind] | {"vocab_size": 258} | args,
    }
    metric = {} if task == "classification" else {"metric": "loss"}
    return {"source": str(model), "definition": definition | metric}
