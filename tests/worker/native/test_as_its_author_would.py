"""Models that are easy to misread, through the real worker, each against its known right value."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from support import modules
from support.workers import synthetic

from trainmark.paths import ASSETS
from trainmark.sections import Dataset
from trainmark.spec.run import Optimizer

pytestmark = pytest.mark.slow

ADAM = Optimizer("adam", 0.03)
KINDS = 16  # of token, drawn independently, so that no honest loss is below ln 16
MODELS = """
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

class Penalized(nn.Linear):
    def forward(self, x):
        return super().forward(x), 0.25 + 0 * self.weight.sum()
class Unexplained(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x), "spread": self.weight.std()}
def explained(targets, outputs, returned):
    return functional.cross_entropy(outputs, targets) + 5 + 0 * returned["spread"]
class Smoothed(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(functional.dropout(x, 0.01, self.training))
        if not self.training:
            return logits
        loss = functional.cross_entropy(logits, labels, label_smoothing=0.6)
        return {"loss": loss, "logits": logits}
class Variance(nn.Module):
    def __init__(self, features, _):
        super().__init__()
        self.mean, self.variance = nn.Linear(features, 1), nn.Linear(features, 1)
    def forward(self, x):
        return self.mean(x), self.variance(x)
class OfOneBatchSize(nn.Linear):
    def forward(self, x):
        return functional.linear(x.view(32, -1), self.weight @ torch.eye(8))
class Recomputing(nn.Linear):
    def forward(self, x):
        linear = super().forward
        return checkpoint(lambda x: linear(x).tanh(), x, use_reentrant=False)
class Annealed(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.steps, self.average = 0, nn.Parameter(torch.zeros(()), requires_grad=False)
    def forward(self, x, labels):
        if self.training:
            self.steps += 1
            self.average += 10
        return 0 * super().forward(x).sum() + self.steps + self.average
class Smooth(nn.Linear):
    def forward(self, x):
        with torch.enable_grad():
            logits = super().forward(x := x.detach().requires_grad_())
            [slope] = torch.autograd.grad(logits.tanh().sum(), x, create_graph=True)
        return logits, 0.01 * slope.square().mean()
class Pairs(nn.Bilinear):
    def __init__(self, features, classes):
        super().__init__(features, features, classes)
    def forward(self, x):
        return super().forward(x, x)
def Regression(features, _):
    return Penalized(features, 1)
def Sigmoids(features, classes):
    return nn.Sequential(nn.Linear(features, classes), nn.Sigmoid())
def Sigmoid(features, _):
    return nn.Sequential(nn.Linear(features, 1), nn.Sigmoid())
def Frozen(features, classes):
    body = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 64))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(64, classes))
def Halved(features, classes):
    body = nn.Linear(features, 64).bfloat16().requires_grad_(False)
    return nn.Sequential(body, nn.Linear(64, classes))
def Lazy(features, classes):
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(classes))
def build(shape, classes, kind):
    return globals()[kind](shape[0], classes)
"""
NEEDS_ITS_MASK = """
from torch import nn
class Pooled(nn.EmbeddingBag):
    def forward(self, ids, attention_mask=None):
        return super().forward(ids, per_sample_weights=attention_mask.float())
def build(shape, classes):
    return Pooled(300, classes, mode="sum")
"""
# Stands in for the package that downloads kernels, and says so if it is ever imported.
HUB_KERNELS = """
import pathlib
pathlib.Path(__file__).with_name("imported").touch()
"""
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 32, "vocab_size": 300}
BART = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
LLAMA = BERT | {"vocab_size": KINDS}
MIXTRAL = LLAMA | {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def records(workers):
    root, random = workers.root, np.random.default_rng(0)

    def saved(name, keys=(), **arrays):
        np.savez(root / f"{name}.npz", **arrays)
        return Dataset(path=str(root / f"{name}.npz"), **dict(keys))

    def blobs(classes):
        y = np.arange(400) % classes
        x = 3 * np.eye(8)[y] + 0.5 * random.normal(size=(400, 8))
        return saved(f"blobs{classes}", x=x.astype(np.float32), y=y)

    data = {2: blobs(2), 4: blobs(4)}
    numbers = saved("numbers", x=random.random((64, 8)), y=random.random(64))
    ids = random.integers(KINDS, size=(800, 6))
    tokens = saved("tokens", {"inputs": ["input_ids"]}, input_ids=ids)
    # Only the last token is labelled, and it repeats the one before it.
    answers = np.where(np.arange(6) == 5, ids[:, 4:5], -100)
    keys = {"inputs": ["input_ids"], "target": "labels"}
    prompts = saved("prompts", keys, input_ids=np.where(answers < 0, ids, answers), labels=answers)
    mask = np.tile(np.arange(6) < 2, (800, 1)).astype(int)
    padded = saved("padded", x=(1 + ids) * mask, attention_mask=mask, y=ids[:, 0] % 2)
    mask = np.arange(6) < np.where(np.arange(800) % 8, 1, 6)[:, None]
    keys = {"inputs": ["input_ids", "attention_mask"]}
    short = saved("short", keys, input_ids=ids * mask, attention_mask=mask.astype(int))

    def own(kind, classes=4, keys=(), **settings):
        definition = {"args": {"kind": kind}, **dict(keys)}
        settings = {"dataset": data[classes], "steps": 80, "optimizer": ADAM} | settings
        return workers.native(code=MODELS, definition=definition, **settings)

    def hub(kind, args, task="causal-lm", config=(), **settings):
        (folder := root / f"hub{workers.started}").mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": kind, **dict(config)}))
        definition = {"library": "transformers", "task": task, "args": args}
        settings = {"dataset": tokens, "steps": 2, "optimizer": ADAM} | settings
        return workers.native(
            source=str(folder), definition=definition, samples=(640, 80), **settings
        )

    ids = synthetic((4,), dtype="int32", vocabulary=50, classes=2, train_samples=64)
    bag = {"dataset": ids, "steps": 30, "code": modules.BAG}
    recipes = {
        "sgd": Optimizer("sgd", 0.5, 0.9, clip_norm=0.2),
        "adamw": Optimizer("adamw", 0.05, weight_decay=0.01),
    }
    remote = {"auto_map": {"AutoConfig": "configuration.Config"}}
    jobs = {
        "flash": hub("llama", LLAMA | {"attn_implementation": "flash_attention_2"}),
        "remote code": hub("made-up", {}, config=remote),
        "penalty": own("Penalized"),
        "unexplained": own("Unexplained"),
        "explained": own("Unexplained", keys={"loss": "explained"}),
        "smoothed": own("Smoothed"),
        "sigmoid": own("Sigmoid", 2),
        "named sigmoid": own("Sigmoid", 2, {"loss": "binary_crossentropy", "metric": "accuracy"}),
        "variance": own("Variance", keys={"loss": "mse"}, dataset=numbers, steps=2),
        "frozen": own("Frozen", steps=2),
        "one size": own("OfOneBatchSize", steps=2, samples=(64, 32)),
        "recomputing": own("Recomputing", steps=2),
        "pairs": own("Pairs", steps=2),
        "annealed": own("Annealed", steps=3),
        "smooth": own("Smooth"),
        "regression": own("Regression", dataset=numbers),
        "sigmoids": own("Sigmoids"),
        "named sigmoids": own("Sigmoids", keys={"loss": "binary_crossentropy"}),
        "lazy": own("Lazy"),
        "halved": own("Halved", steps=2, precision="mixed_bfloat16"),
        "bart": hub("bart", BART | {"vocab_size": KINDS}, steps=40),
        "bert": hub("bert", BERT, steps=40),
        "encoder": hub("bert", BERT | {"is_decoder": False}),
        "prompts": hub("llama", LLAMA, dataset=prompts, steps=40),
        "short": hub("llama", LLAMA, dataset=short, batch=2, steps=8),
        "mixtral": hub("mixtral", MIXTRAL),
        "bert mask": hub("bert", BERT, "classification", dataset=padded),
        "own mask": workers.native(code=NEEDS_ITS_MASK, dataset=padded),
    }
    for name, recipe in recipes.items():
        for sparse in (True, False):
            definition = {"args": {"sparse": sparse}}
            jobs[name, sparse] = workers.native(**bag, definition=definition, optimizer=recipe)
    (root / "planted").mkdir()
    (root / "planted/kernels.py").write_text(HUB_KERNELS)
    return workers.finish_all(jobs, f"import sys; sys.path.insert(0, {str(root / 'planted')!r})")


def ok(record):
    assert record.status == "ok", record.reason
    return record


def test_a_penalty_is_added_to_the_task_s_loss(records):
    history = ok(records["penalty"]).history
    assert history.val_accuracy[-1] > 0.97
    assert 0.25 < history.loss[-1] < 0.35


def test_a_number_of_unknown_meaning_is_refused_until_a_loss_explains_it(records):
    refused, history = records["unexplained"], ok(records["explained"]).history
    assert (refused.status, "'spread'" in refused.reason, "`loss`" in refused.reason) == (
        "failed",
        True,
        True,
    )
    assert (5 < history.loss[-1] < 5.1, history.val_accuracy[-1] > 0.97) == (True, True)


def test_a_loss_that_is_returned_only_in_training_is_trained_and_tested(records):
    least = -0.55 * math.log(0.55) - 3 * 0.15 * math.log(0.15)  # of the smoothed labels
    history = ok(records["smoothed"]).history
    assert least < history.loss[-1] < least + 0.05
    assert least < history.val_loss[-1] < least + 0.05
    assert history.val_accuracy[-1] > 0.97


@pytest.mark.parametrize("name", ["sigmoid", "named sigmoid", "named sigmoids"])
def test_a_probability_is_not_read_as_a_logit(records, name):
    history = ok(records[name]).history
    assert (history.val_accuracy[-1] > 0.97, history.val_loss[-1] < 0.1) == (True, True)


def test_a_second_output_of_a_regression_is_no_auxiliary_head(records):
    [warning] = ok(records["variance"]).warnings
    assert warning == "The loss does not reach 2 parameters, such as variance.bias."


@pytest.mark.parametrize(("name", "key"), [("regression", "mse"), ("sigmoids", "cross_entropy")])
def test_a_loss_that_cannot_be_told_is_asked_for(records, name, key):
    assert (records[name].status, f"`loss: {key}`" in records[name].reason) == ("failed", True)


def test_a_model_s_own_counters_start_with_the_first_timed_step(records):
    assert ok(records["annealed"]).curve.loss == [11, 22, 33]


@pytest.mark.parametrize("name", ["lazy", "smooth"])
def test_lazy_layers_and_a_penalty_on_gradients_train(records, name):
    assert ok(records[name]).history.val_accuracy[-1] > 0.97


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("frozen", 2 * (8 * 64 + 64 * 64 + 64 * 4), 2 * 64 * 4),
        ("pairs", 2 * 8 * 8 * 4, 2 * 8 * 8 * 4),
        ("recomputing", 2 * 8 * 4, 2 * 8 * 4),
        # The product of the weights is taken once for the whole batch.
        ("one size", 2 * 8 * 4 + 2 * 4 * 8 * 8 // 32, 2 * 8 * 4 + 2 * 4 * 8 * 8 // 32),
    ],
)
def test_the_backward_pass_is_counted_as_it_runs(records, name, forward, backward):
    cost = ok(records[name]).cost
    assert (cost.forward_flops, cost.training_flops) == (forward, forward + backward)


def test_the_experts_of_a_mixture_are_counted(records):
    length, width = 6, 16
    attention, experts = 8 * width**2 + 4 * length * width, 2 * (3 * 2 * width * 32)
    a_token = attention + 2 * width * 4 + experts + 2 * width * KINDS
    cost = ok(records["mixtral"]).cost
    assert cost.forward_flops == pytest.approx(length * a_token, rel=0.01)
    assert cost.training_flops == pytest.approx(3 * length * a_token, rel=0.01)


def test_the_sizes_that_follow_from_an_architecture_s_args_are_derived(records):
    layer = 4 * 16 * 16 + 3 * 16 * 32 + 2 * 16
    assert ok(records["prompts"]).cost.parameters == 2 * KINDS * 16 + layer + 16


def test_every_type_of_parameter_is_named(records):
    assert ok(records["halved"]).evidence.parameter_type == "bfloat16+float32"


@pytest.mark.parametrize("name", ["bart", "bert"])
def test_a_causal_model_cannot_predict_random_tokens(records, name):
    assert 0.99 * math.log(KINDS) < ok(records[name]).history.val_loss[-1] < 1.1 * math.log(KINDS)


def test_a_model_that_sees_later_tokens_is_refused(records):
    assert (records["encoder"].status, "`task: masked-lm`" in records["encoder"].reason) == (
        "failed",
        True,
    )


def test_a_dataset_s_own_labels_say_which_tokens_count(records):
    assert ok(records["prompts"]).history.val_loss[-1] < 0.2


def test_a_batch_of_one_token_texts_is_no_divergence(records):
    assert ok(records["short"]).history.val_loss[-1] > 0.9 * math.log(KINDS)


@pytest.mark.parametrize("name", ["bert mask", "own mask"])
def test_a_mask_beside_the_tokens_arrives_and_its_padding_is_not_counted(records, name):
    assert (ok(records[name]).cost.tokens, records[name].warnings) == (2, [])


def test_sparse_gradients_train_under_sgd_as_dense_ones_do(records):
    sparse, dense = ok(records["sgd", True]), ok(records["sgd", False])
    assert sparse.curve.loss == pytest.approx(dense.curve.loss, abs=1e-5)
    assert sparse.fingerprint.gradient_norms == pytest.approx(dense.fingerprint.gradient_norms)


def test_sparse_gradients_train_under_adamw(records):
    sparse, dense = ok(records["adamw", True]), ok(records["adamw", False])
    assert sparse.history.loss[-1] == pytest.approx(dense.history.loss[-1], abs=0.05)
    assert sparse.history.loss[-1] < 0.6 * sparse.history.loss[0]


def test_no_code_comes_from_the_hub_unasked(workers, records):
    flash, remote = records["flash"], records["remote code"]
    assert (flash.status, "name a kernel of the hub" in flash.reason) == ("unsupported", True)
    assert (remote.status, "needs code from the hub" in remote.reason) == ("failed", True)
    assert not (workers.root / "planted/imported").exists()


def test_the_quick_sweep_finds_no_difference_from_plain_loops():
    command = [sys.executable, "-m", "benchmarks.model_sweep", "--quick"]
    done = subprocess.run(command, cwd=ASSETS, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("agrees: ") >= 55
