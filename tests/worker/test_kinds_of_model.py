"""Ordinary models that a loop of our own could train wrongly, and without a word."""

from dataclasses import replace

import numpy as np
import pytest
from support import workers as support
from support.workers import synthetic

from trainmark.analysis.audit import against_fit
from trainmark.sections import Dataset
from trainmark.spec.run import NetworkSpec, Optimizer

pytestmark = pytest.mark.slow

SOURCE = support.__file__.replace("workers.py", "models.py")
TWO_CLASSES = {"dataset": synthetic([6], classes=2, test_samples=64)}
TOKENS = {"dataset": synthetic([12], dtype="int32", vocabulary=60, classes=2, test_samples=64)}
STEPS = {"dataset": synthetic([5, 3], classes=2, test_samples=40)}
OWN = {"optimizer": Optimizer("model", 0.0)}
FIT = {"loop": "fit"}


@pytest.fixture(scope="module")
def job(workers):
    def make(function, args=None, pixels=None, loss=None, metric=None, **settings):
        network = NetworkSpec(
            function=function, args=args or {}, pixels=pixels, loss=loss, metric=metric
        )
        return workers.job("own", source=SOURCE, definition=network, **settings)

    return make


def scores(record):
    assert record.status == "ok", record.reason
    return [*record.history.val_loss, *record.history.val_accuracy]


def alike(one, other):
    return scores(one) == pytest.approx(scores(other), rel=1e-4)


def agrees_with_fit(record):
    assert record.status == "ok", record.reason
    return against_fit(record.replay).verdict == "agrees"


def test_probabilities_score_as_their_logits_do_however_they_came_to_be(workers, job):
    sigmoids = ("sigmoid_op", "sigmoid_by_hand", "sigmoid_in_a_subclass")
    names = ("one_logit", *sigmoids, "logit_that_starts_between_0_and_1")
    jobs = {name: job(name, repeat=1, **TWO_CLASSES) for name in names}
    labels = workers.root / "labels.npz"
    x = np.random.RandomState(0).normal(size=(300, 6)).astype("float32")
    np.savez(labels, x=x, y=(x[:, :3] > 0).astype("float32"))
    several = {"dataset": Dataset(path=str(labels)), "loss": "binary_crossentropy", "repeat": 1}
    jobs |= {
        name: job(name, metric="binary_accuracy", **several)
        for name in ("three_logits", "sigmoid_on_each")
    }
    for name in ("plain", "softmax_unless_training"):
        jobs[name] = job(name, repeat=1, **TWO_CLASSES)
    jobs["two heads"] = job("two_heads", **TWO_CLASSES)
    jobs["two targets"] = job("two_heads", {"loss": ["hinge", "mse"]}, **TWO_CLASSES)
    jobs["autoencoder"] = job("autoencoder", **TWO_CLASSES)
    ran = workers.finish_all(jobs)
    assert "which fails on outputs of shape (6,)" in ran["autoencoder"].reason
    assert alike(ran["softmax_unless_training"], ran["plain"])
    assert "gives several outputs. Compile it" in ran["two heads"].reason
    assert "outputs that need different targets" in ran["two targets"].reason
    for name in sigmoids:
        assert alike(ran[name], ran["one_logit"])
    # As a logit, 0.5 costs 0.47 or 0.97 a sample. As a probability it would cost log 2 on each.
    assert ran["logit_that_starts_between_0_and_1"].fingerprint.loss != pytest.approx(0.693, 1e-2)
    assert alike(ran["sigmoid_on_each"], ran["three_logits"])


def test_optimizers_on_an_embedding_do_what_they_do_under_fit(workers, job):
    kinds = {
        "adam": ("embedding", {"optimizer": Optimizer("adam", 0.05)}),
        "momentum": ("embedding", {"optimizer": Optimizer("sgd", 0.5, momentum=0.9)}),
        "adamw": ("embedding_with_adamw", OWN),
    }
    ran = workers.finish_all(
        {
            (name, loop): job(function, loop=loop, steps=24, **TOKENS, **settings)
            for name, (function, settings) in kinds.items()
            for loop in ("tuned", "fit")
        }
    )
    for name in kinds:
        assert alike(ran[name, "tuned"], ran[name, "fit"])
        assert agrees_with_fit(ran[name, "tuned"])


FAULTS = """
import tensorflow as tf
from trainmark.worker.keras.engines import tensorflow_ops as updates
updates._if_dense = lambda fused, it, g, *rest: fused(it, tf.convert_to_tensor(g), *rest)
momentum = updates._momentum
def forgetful(sgd, gradient, variable, rate):
    sgd.momentums[sgd._get_variable_index(variable)].assign(0 * gradient)
    momentum(sgd, gradient, variable, rate)
updates._momentum = forgetful
from trainmark.worker.keras.task import Task
objective = Task.objective
def flattering(task, x, y, replicas=1):
    loss, scores = objective(task, x, y, replicas)
    return loss, scores + [0, 0.1 * (task.model.output_shape[-1] == 1)]
Task.objective = flattering
"""


def test_faults_that_one_step_cannot_show_are_caught_against_fit(workers, job):
    jobs = {
        "adam": job("embedding", optimizer=Optimizer("adam", 0.01), **TOKENS),
        "momentum": job("plain"),
        "metric": job("one_logit", optimizer=Optimizer("sgd"), **TWO_CLASSES),
    }
    for name, record in workers.finish_all(jobs, FAULTS).items():
        row = workers.summary(record)
        assert row["audit"] == "disagrees", name
        assert "differs from Keras's fit" in row["warnings"]


def test_pixels_are_rescaled_once_or_the_key_that_says_so_is_named(workers, job):
    once = {"repeat": 1}
    ran = workers.finish_all(
        {name: job(name, **once) for name in ("plain", "rescaling", "dividing", "normalizing")}
        | {
            "centring": job("centring", **once),
            "under fit": job("rescaling", **once, **FIT),
            "told": job("dividing", pixels="raw", **once),
            "overruled": job("rescaling", pixels="scaled", **once),
        }
    )
    for name in ("rescaling", "under fit", "told"):
        assert alike(ran[name], ran["plain"])
    assert "from 0 to 255" in ran["rescaling"].warnings[0]
    for name in ("dividing", "normalizing"):
        assert (ran[name].status, "`pixels: raw`" in ran[name].reason) == ("failed", True)
    assert not alike(ran["overruled"], ran["plain"])
    assert ran["centring"].warnings == ran["told"].warnings == ran["overruled"].warnings == []


def test_a_models_own_training_is_honoured_or_named(workers, job):
    ran = workers.finish_all(
        {
            "plain": job("plain", repeat=1),
            "replaced": job("compiled", repeat=1),
            "own": job("compiled", **OWN),
            "own decaying": job("compiled", {"decay": 0.1}, repeat=1, **OWN),
            "own repeated": job("compiled", repeat=1, **OWN),
            "nesterov": job("nesterov", **OWN),
            "none to use": job("plain", **OWN),
            "like own": job("plain", repeat=1, optimizer=Optimizer("sgd", 0.05, 0.9)),
        }
        | {
            (name, loop): job(name, loop=loop, repeat=1)
            for name in ("two_updates", "own_loss")
            for loop in ("tuned", "fit")
        }
    )
    for name, method in (("two_updates", "train_step"), ("own_loss", "compute_loss")):
        assert ran[name, "tuned"].status == "unsupported"
        assert f"its own {method}" in ran[name, "tuned"].reason
    plain = ran["plain"].history
    assert ran["two_updates", "fit"].history.val_loss[0] != pytest.approx(plain.val_loss[0], 1e-2)
    assert ran["own_loss", "fit"].history.loss[0] == pytest.approx(plain.loss[0] + 5, rel=1e-4)

    (optimizer,) = ran["replaced"].warnings
    assert "compiled with SGD" in optimizer
    assert alike(ran["own repeated"], ran["like own"])
    assert not alike(ran["own decaying"], ran["like own"])
    assert ran["own repeated"].fingerprint.gradient == pytest.approx(
        ran["plain"].fingerprint.gradient, abs=1e-4
    )
    assert agrees_with_fit(ran["own"])
    assert agrees_with_fit(ran["nesterov"])
    assert "needs a model that is compiled" in ran["none to use"].reason


def test_recurrent_layers_with_dropout_or_state_train_and_are_audited(workers, job):
    names = ("lstm_dropout", "gru_dropout_both_ways", "cell_dropout")
    names += ("stateful", "stateful_subclass")
    jobs = {name: job(name, **STEPS) for name in names}
    ran = workers.finish_all(jobs | {"misfit": job("stateful", {"batch": 16}, **STEPS)})
    for name in names:
        assert agrees_with_fit(ran[name]), name
        assert ran[name].fingerprint, name
    assert (ran["misfit"].status, ran["misfit"].reason[:44]) == (
        "unsupported",
        "The model's input fixes its batch at 16 on e",
    )


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_the_other_frameworks_agree_with_their_own_fit(workers, job, framework):
    axes = {"framework": framework, "jit": framework == "jax"}
    jobs = {
        "stateful": job("stateful", **STEPS, **axes),
        "sigmoid": job("sigmoid_in_a_subclass", **TWO_CLASSES, **axes),
        "rescaling": job("rescaling", **axes),
        "nesterov": job("nesterov", **OWN, **axes),
    }
    for name, record in workers.finish_all(jobs).items():
        assert agrees_with_fit(record), name


def test_what_xla_cannot_compile_is_unsupported_and_named(workers, job):
    ran = workers.finish_all(
        {n: job(n, jit=True) for n in ("rotating", "zooming", "calling_numpy")}
    )
    ran["jax"] = workers.finish(job("calling_numpy", framework="jax", jit=True))
    assert {record.status for record in ran.values()} == {"unsupported"}
    assert [record.reason.removeprefix("XLA cannot compile ") for record in ran.values()] == [
        "the op ImageProjectiveTransformV3.",
        "the op ImageProjectiveTransformV3.",
        "the op PyFunc.",
        "the layer InNumpy, which hands its tensors to NumPy.",
    ]


def test_a_model_with_noise_attention_norms_and_penalties_agrees_with_fit(workers, job):
    assert agrees_with_fit(workers.finish(job("regularized", optimizer=Optimizer("adam", 0.001))))


def test_a_file_that_the_model_read_unseen_is_named(workers):
    (workers.root / "units-a.txt").write_text("10")
    code = """
    import keras, pathlib
    def build(shape, classes):
        units = int(next(pathlib.Path(__file__).parent.glob("units-*")).read_text())
        stack = [keras.layers.Flatten(), keras.layers.Dense(units)]
        return keras.Sequential([keras.Input(shape), *stack])
    """
    unlisted = workers.job("own", repeat=1, **workers.own(code))
    unlisted = replace(unlisted, files=[unlisted.source])
    files = [unlisted.source, str(workers.root / "units-a.txt")]
    listed = replace(unlisted, files=files, run_dir=f"{unlisted.run_dir}-listed")
    ran = workers.finish_all({"unlisted": unlisted, "listed": listed})
    (warning,) = ran["unlisted"].warnings
    assert ("units-a.txt" in warning, "`files`" in warning) == (True, True)
    assert ran["listed"].warnings == []
