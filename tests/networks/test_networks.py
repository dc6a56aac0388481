import numpy as np
import pytest

from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training

CIFAR, MNIST = (32, 32, 3), (28, 28, 1)


def build(name, shape, classes=10):
    from trainmark.worker.keras.models import load_network

    data = DataSpec("d", "d", shape, classes, 1, 0)
    return load_network(RunSpec(Cell(name, "cpu", 1), Shape("cpu"), data, Training()), None).model


@pytest.mark.parametrize(
    ("name", "shape", "classes", "total", "trainable"),
    [
        ("mlp", MNIST, 10, 101_770, 101_770),
        ("mnist-cnn", MNIST, 10, 3_274_634, 3_274_634),
        ("cnn10", CIFAR, 10, 1_927_946, 1_925_258),
        ("wrn-28-10", CIFAR, 10, 36_511_722, 36_491_530),
        ("gru", (200, 750), 2, 338_049, 338_049),
        ("lstm-small", (50, 128), 10, 526_336, 526_336),
        ("lstm-medium", (50, 512), 10, 8_396_800, 8_396_800),
        ("lstm-large", (50, 1024), 10, 33_570_816, 33_570_816),
    ],
)
def test_networks_have_the_parameters_of_their_originals(name, shape, classes, total, trainable):
    model = build(name, shape, classes)
    assert model.count_params() == total
    assert sum(np.prod(variable.shape) for variable in model.trainable_variables) == trainable


def test_cnn10s_flops_are_those_counted_by_hand():
    from trainmark.worker.keras.flops import counting

    model = build("cnn10", CIFAR)
    with counting(model) as count:
        model(np.zeros((2, *CIFAR), np.float32))
    stages = [(32, 3, 64), (16, 64, 128), (8, 128, 256)]
    by_hand = sum(side**2 * 9 * out * (into + 2 * out) for side, into, out in stages) + 256 * 10
    assert round(by_hand / 1e6) == 266
    assert count.flops(samples=2) == 2 * by_hand


def test_block_and_generic_lstms_agree_in_outputs_and_gradients():
    import tensorflow as tf

    from trainmark.worker.keras.block_lstm import use_block_kernel

    model = build("lstm-small", (50, 128))
    x = np.random.RandomState(0).uniform(size=(4, 50, 128)).astype(np.float32)

    def outputs_and_gradients():
        with tf.GradientTape() as tape:
            outputs = model(x)
        return [outputs, *tape.gradient(outputs, model.trainable_variables)]

    generic = outputs_and_gradients()
    for layer in model.layers[1:]:
        use_block_kernel(layer)
    for ours, theirs in zip(outputs_and_gradients(), generic, strict=True):
        assert 0 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 1e-5
