"""A part of benchmarks/keras_sweep.py: models against their authors' own calls of `fit`."""

import subprocess
import sys

import pytest
from support.workers import synthetic

from trainmark.paths import ASSETS
from trainmark.sections import Dataset
from trainmark.spec.run import Optimizer

pytestmark = pytest.mark.slow

PARTS = {
    "tensorflow": "own_function named_heads head_without_a_loss masked_tagger "
    "some_weights_in_bfloat16 --loop tuned",
    # Here the FLOPs are checked too, against PyTorch's counter.
    "torch": "smoothed summed dice_of_the_batch regression auxiliary_head regularized saved "
    "loss_only_in_training text_with_mask_zero text_with_a_mask_input frozen_backbone "
    "frozen_middle_and_stopped_gradient own_steps",
}
MODELS = """
import keras, torch
from keras import layers

def frozen_words(shape, classes):
    words = layers.Embedding(258, 4, mask_zero=True, dtype="bfloat16", trainable=False)
    head = [layers.GlobalAveragePooling1D(), layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape, dtype="int32"), words, *head])

def regression(shape, classes, keeps_its_bias=False):
    start = {"kernel_initializer": "zeros", "bias_initializer": "ones"}
    model = keras.Sequential([keras.Input(shape), layers.Dense(1, **start)])
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"] * keeps_its_bias)
    mean_output = keras.metrics.MeanMetricWrapper(lambda y, outputs: outputs, "mean_output")
    model.compile(optimizer, lambda y, outputs: 0 * outputs, metrics=[mean_output])
    return model

class OwnLoss(torch.nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x)

class AuxiliaryHead(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x),) * 2 if self.training else super().forward(x)

def module(shape, classes, kind):
    return globals()[kind](shape[0], classes)
"""


@pytest.mark.parametrize("framework", PARTS)
def test_models_train_as_under_their_authors_fit(framework):
    command = [sys.executable, "-m", "benchmarks.keras_sweep", framework, *PARTS[framework].split()]
    ended = subprocess.run(command, cwd=ASSETS, capture_output=True, text=True, check=False)
    assert (ended.returncode, "agrees" in ended.stdout) == (0, True), ended.stdout + ended.stderr


def test_records_tell_what_ran_and_modules_that_keras_would_change_are_refused(workers):
    def job(function, dataset, args=None, **settings):
        own = workers.own(MODELS, function, args=args or {})
        return workers.job("own", dataset, framework="torch", batch=8, repeat=1, **own | settings)

    (texts := workers.root / "texts.csv").write_text(
        "text,label\n" + "".join(f"{n:03},{n % 2}\n" for n in range(40))
    )
    text = Dataset(path=str(texts), text="text", target="label", tokenizer="bytes")
    points, halving = (
        synthetic([4], classes=3, test_samples=8),
        Optimizer("adamw", 0.1, weight_decay=5),
    )
    ran = workers.finish_all(
        {
            "text": job("frozen_words", text),
            "decayed": job("regression", points, optimizer=halving),
            "kept": job("regression", points, {"keeps_its_bias": True}, optimizer=halving),
        }
        | {k: job("module", points, {"kind": k}, loop="fit") for k in ("OwnLoss", "AuxiliaryHead")}
    )
    cost, evidence = ran["text"].cost, ran["text"].evidence
    assert (cost.tokens, cost.forward_flops, cost.training_flops) == (3, 16, 32)
    assert evidence.parameter_type == "bfloat16+float32"
    assert workers.summary(ran["kept"])["metric_name"] == "mean_output"
    biases = [ran[name].history.val_accuracy[0] for name in ("decayed", "kept")]
    assert biases == pytest.approx([0.5**4, 1])
    for kind in ("OwnLoss", "AuxiliaryHead"):
        assert (ran[kind].status, "`loop: tuned`" in ran[kind].reason) == ("unsupported", True)
