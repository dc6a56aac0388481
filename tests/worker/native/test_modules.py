"""PyTorch modules of many kinds, through the real worker and with no Keras."""

import numpy as np
import pytest
from support import modules
from support.workers import synthetic

from trainmark.sections import Dataset
from trainmark.spec.run import NetworkSpec, Optimizer

pytestmark = pytest.mark.slow

ADAM = Optimizer("adam", 0.01)
RECIPE = Optimizer(
    "adamw", 0.01, weight_decay=0.1, clip_norm=0.5, warmup_steps=3, schedule="cosine"
)
PLAIN_RECIPE = Optimizer(
    "sgd", 0.2, drop_after=(1,), clip_norm=0.5, warmup_steps=3, schedule="cosine"
)
# Keras's Adam adds its epsilon before the bias correction, and PyTorch's adds it after.
EPSILON_AS_IN_PYTORCH = """
import keras
def epsilon(adam):
    return 1e-8 * (1 - adam.beta_2 ** keras.ops.cast(adam.iterations + 1, "float32")) ** 0.5
keras.optimizers.AdamW.epsilon = property(epsilon, lambda *_: None)
"""
TWO_INPUTS = """
import torch
from torch import nn
class Both(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.left, self.right = nn.Linear(shapes["size"][0], 1), nn.Embedding(3, 1)
    def predict(self, size, kind):
        return self.left(size) + self.right(kind[:, 0])
class ByName(Both):
    def forward(self, kind, size): return self.predict(size, kind)
class InOrder(Both):
    def forward(self, a, b): return self.predict(a, b)
class AsADict(Both):
    def forward(self, batch): return {"logits": self.predict(**batch)}
class OwnLoss(Both):
    def forward(self, size, kind, labels):
        return ((self.predict(size, kind)[:, 0] - labels) ** 2).mean()
def build(shapes, classes, kind):
    return globals()[kind](shapes)
"""
OWN_LANGUAGE_MODEL = """
from torch import nn
def build(shape, vocabulary):
    return nn.Sequential(nn.Embedding(vocabulary, 16), nn.Linear(16, vocabulary))
"""
NOISY = """
import torch
class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) + torch.randn(len(x), 784))
def build(shape, classes):
    return Noisy(784, classes)
"""
TWINS = {
    "mlp": ({}, (8, 8, 1)),
    "mnist-cnn": ({}, (9, 7, 1)),
    "cnn10": ({}, (8, 8, 3)),
    "wrn-28-10": ({"blocks": 2, "width": 1}, (10, 9, 3)),
    "lstm-small": ({"units": 8, "depth": 2}, (5, 3)),
    "transformer": ({"width": 12, "heads": 3, "depth": 2}, (8, 8, 3)),
}


def twin_settings(name):
    args, shape = TWINS[name]
    data = synthetic(shape, train_samples=32, test_samples=8)
    return {"builtin": name, "args": args}, {"dataset": data, "batch": 8, "steps": 2}


@pytest.fixture(scope="module")
def records(workers):
    root, native = workers.root, workers.native
    random = np.random.default_rng(0)
    size, kind = random.random((200, 4), np.float32), random.integers(3, size=200)
    np.savez(root / "tree.npz", size=size, kind=kind, price=size.sum(1) + kind)
    tree = Dataset(path=str(root / "tree.npz"), inputs=["size", "kind"], target="price", classes=0)
    text = {"dataset": modules.corpus(root), "batch": 8, "steps": 20, "optimizer": ADAM}
    rows = {"dataset": modules.reviews(root), "batch": 8, "steps": 30, "optimizer": ADAM}
    images = {
        "dataset": synthetic((32, 32, 1), dtype="uint8", train_samples=8),
        "batch": 4,
        "steps": 1,
    }

    def hub(*model, **args):
        return modules.from_transformers(root, *model, **args)

    gpt = hub("gpt2", "causal-lm")
    jobs = {
        "plain": native(code=modules.NORMALIZED),
        "streamed": native(code=modules.NORMALIZED, device_data_mb=0),
        **{
            name: native(code=modules.NORMALIZED, **axes)
            for name, axes in {
                "accumulate": {"accumulate": 4},
                "checkpointing": {"checkpointing": True},
                "mixed_bfloat16": {"precision": "mixed_bfloat16"},
                "mixed_float16": {"precision": "mixed_float16", "optimizer": RECIPE},
                "mirrored": {"strategy": "mirrored"},
                "jit": {"jit": True},
            }.items()
        },
        "no blocks": native("mlp", checkpointing=True),
        "noisy": native(code=NOISY),
        "adamw": native("mlp", optimizer=RECIPE, steps=12),
        "recipe": native("mlp", optimizer=PLAIN_RECIPE, steps=12),
        "gpt": native(**gpt, **text),
        "gpt checkpointing": native(**gpt, **text, checkpointing=True),
        "gpt eager": native(**hub("gpt2", "causal-lm", attn_implementation="eager"), **text),
        "gpt flash": native(**hub("gpt2", "causal-lm", attn_pdrop=0.0), **text),
        "gpt padded": native(**gpt, **rows),
        "gpt padded accumulate": native(**gpt, **rows, accumulate=4),
        "gpt classifier": native(**hub("gpt2", "classification"), **rows),
        "bert classifier": native(**hub("distilbert", "classification"), **rows),
        "bert masked": native(**hub("distilbert", "masked-lm"), **rows),
        "misspelled": native(**hub("gpt2", "causal-lm", n_layers=1), **text),
        "few tokens": native(**hub("gpt2", "causal-lm", vocab_size=100), **text),
        "own language": native(code=OWN_LANGUAGE_MODEL, definition={"task": "causal-lm"}, **text),
        "timm": native(
            definition={"library": "timm", "model": "vit_tiny_patch16_224", "args": {"depth": 1}},
            **images,
        ),
        "torchvision": native(
            definition={"library": "torchvision", "model": "squeezenet1_1"}, **images
        ),
        "unknown": native(definition={"library": "timm", "model": "resnet18x"}, **images),
        "generic": native(
            "lstm-small",
            None,
            twin_settings("lstm-small")[0],
            rnn_kernel="generic",
            **twin_settings("lstm-small")[1],
        ),
    }
    for kind in ("ByName", "InOrder", "AsADict", "OwnLoss"):
        scores = {} if kind == "OwnLoss" else {"loss": "mse", "metric": "mae"}
        definition = {"args": {"kind": kind}, **scores}
        jobs[kind] = native(code=TWO_INPUTS, definition=definition, dataset=tree, steps=40)
    for name in TWINS:
        definition, settings = twin_settings(name)
        jobs[f"twin {name}"] = native(name, definition=definition, **settings)
    return workers.finish_all(jobs)


@pytest.fixture(scope="module")
def in_keras(workers):
    jobs = {
        "adamw": workers.job("mlp", optimizer=RECIPE, steps=12),
        "recipe": workers.job("mlp", optimizer=PLAIN_RECIPE, steps=12),
    }
    for name in TWINS:
        definition, settings = twin_settings(name)
        jobs[name] = workers.job(name, definition=NetworkSpec(**definition), **settings)
    return workers.finish_all(jobs, EPSILON_AS_IN_PYTORCH)


def ok(record):
    assert (record.status, record.warnings) == ("ok", []), record.reason
    return record


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_computes_what_the_keras_network_does(workers, records, in_keras, name):
    twin, original = ok(records[f"twin {name}"]), in_keras[name]
    assert workers.audit(twin, original).verdict == "agrees"
    assert twin.cost.forward_flops == original.cost.forward_flops
    assert twin.history.val_loss == pytest.approx(original.history.val_loss, rel=2e-3, abs=1e-3)
    assert [workers.summary(each)["ran_native"] for each in (twin, original)] == ["true", "false"]


@pytest.mark.parametrize("name", ["recipe", "adamw"])
def test_clipping_and_a_schedule_are_the_same_under_keras(workers, records, in_keras, name):
    native, original = ok(records[name]), ok(in_keras[name])
    assert native.curve.loss == pytest.approx(original.curve.loss, abs=1e-4)
    assert workers.audit(native, original).verdict == "agrees"


@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("accumulate", {"micro_batches": 4, "replica_batches": [32]}),
        ("checkpointing", {"recomputed_blocks": 2}),
        ("mixed_bfloat16", {"compute_type": "bfloat16", "parameter_type": "float32"}),
        ("mixed_float16", {"compute_type": "float16"}),
        ("mirrored", {"strategy": "DistributedDataParallel"}),
        ("jit", {"compiled": True, "graph_breaks": 0, "recompiles": 0}),
        ("streamed", {"feed": "streamed", "attention": "none", "recomputed_blocks": 0}),
    ],
)
def test_each_setting_is_seen_to_run_and_computes_the_plain_step(workers, records, name, seen):
    record = ok(records[name])
    assert {fact: getattr(record.evidence, fact) for fact in seen} == seen
    assert workers.audit(record, records["plain"]).verdict == "agrees"


def test_streamed_data_gives_the_same_losses(records):
    assert records["streamed"].curve == records["plain"].curve


def test_noise_that_cannot_be_turned_off_leaves_no_fingerprint(records):
    assert ok(records["noisy"]).fingerprint is None


@pytest.mark.parametrize(
    ("name", "status", "reason"),
    [
        ("no blocks", "unsupported", "no list in this model holds any"),
        ("misspelled", "failed", "gpt2 has no 'n_layers'. Did you mean 'n_layer'?"),
        ("few tokens", "failed", "258 kinds of token, and the model only 100"),
        ("unknown", "failed", "timm has no model 'resnet18x'. Did you mean"),
    ],
)
def test_what_cannot_be_done_says_why(records, name, status, reason):
    assert (records[name].status, reason in records[name].reason) == (status, True)


@pytest.mark.parametrize("name", ["gpt", "gpt padded", "bert masked", "own language"])
def test_a_language_model_learns(records, name):
    record = ok(records[name])
    assert record.history.val_loss[-1] < 0.7 * np.log(258)
    assert record.history.val_accuracy == record.history.val_loss


@pytest.mark.parametrize("name", ["gpt classifier", "bert classifier"])
def test_a_text_classifier_learns(records, name):
    assert ok(records[name]).history.val_accuracy[-1] == 1


def test_the_attention_kernel_is_told(records):
    kernels = [ok(records[name]).evidence.attention for name in ("gpt", "gpt eager", "gpt flash")]
    assert kernels == ["math", "eager", "flash"]


def test_flops_include_attention_and_leave_out_recomputation(records):
    length, width, layers = 16, 16, 2
    a_token = layers * (24 * width**2 + 4 * length * width) + 2 * width * 258
    for name in ("gpt", "gpt checkpointing", "gpt flash"):
        assert ok(records[name]).cost.forward_flops == length * a_token


def test_padding_is_not_counted_as_tokens(workers, records):
    lines = (workers.root / "reviews.csv").read_text().splitlines()[1:]
    mean = np.mean([len(line.partition(",")[0].strip()) for line in lines])
    assert records["gpt padded"].cost.tokens == pytest.approx(mean, rel=0.1)
    row = workers.summary(records["gpt"])
    assert float(row["tokens_per_s"]) == pytest.approx(16 * float(row["samples_per_s"]))


def test_micro_batches_are_weighed_by_their_tokens(workers, records):
    split, whole = records["gpt padded accumulate"].fingerprint, records["gpt padded"].fingerprint
    assert split.loss == pytest.approx(whole.loss, rel=1e-6)
    assert split.gradient_norms == pytest.approx(whole.gradient_norms, rel=1e-4)


@pytest.mark.parametrize("kind", ["InOrder", "AsADict", "OwnLoss"])
def test_several_inputs_reach_a_model_however_it_takes_them(records, kind):
    by_name = ok(records["ByName"])
    assert by_name.history.val_loss[-1] < 0.1
    assert ok(records[kind]).history.val_loss == pytest.approx(by_name.history.val_loss, rel=1e-4)


@pytest.mark.parametrize("name", ["timm", "torchvision"])
def test_an_image_library_s_model_is_fitted_to_the_data(records, name):
    assert ok(records[name]).fingerprint
    assert name in records[name].machine.software


def test_the_generic_lstm_is_a_loop(records):
    kernels = [ok(records[name]).evidence.rnn_kernel for name in ("twin lstm-small", "generic")]
    assert kernels == ["onednn", "generic"]
