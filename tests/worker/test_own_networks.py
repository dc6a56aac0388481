import subprocess
import sys

import pytest
from support.workers import synthetic

from trainmark.spec.run import NetworkSpec

MLP = """
import keras
from keras.layers import Dense, Flatten
def build(shape, classes, end=None):
    stack = [Flatten(), Dense(128, "relu"), Dense(classes, end)]
    return keras.Sequential([keras.Input(shape), *stack])
def smoothed(targets, outputs):
    return keras.losses.sparse_categorical_crossentropy(targets, outputs, from_logits=True) + 1
"""


@pytest.fixture(scope="module")
def built_in(workers):
    return workers.run()


def test_a_model_that_ends_in_softmax_trains_like_one_that_gives_logits(workers, built_in):
    record = workers.run("own", **workers.own(MLP, args={"end": "softmax"}))
    assert record.history.val_loss == pytest.approx(built_in.history.val_loss, rel=1e-5)


def test_a_mistake_is_reported_with_its_file_and_line(workers):
    settings = workers.own("import keras\ndef build(shape, classes):\n    keras.layers.Dense(-1)\n")
    record = workers.run("own", **settings)
    assert record.status == "failed"
    assert record.reason.startswith(f"{settings['source']}, line 3: ValueError")


@pytest.mark.slow
def test_a_loss_and_a_metric_can_be_named(workers, built_in):
    settings = workers.own(MLP, loss="smoothed", metric="sparse_top_k_categorical_accuracy")
    history = workers.run("own", **settings).history
    assert history.val_loss == pytest.approx([built_in.history.val_loss[0] + 1], rel=1e-5)
    assert history.val_accuracy[0] > built_in.history.val_accuracy[0] + 0.2


@pytest.mark.slow
def test_outputs_that_do_not_fit_the_classes_are_named(workers):
    record = workers.run("own", **workers.own(MLP.replace("Dense(classes", "Dense(7")))
    assert record.status == "failed"
    assert "outputs of shape (7,) a sample, but dataset" in record.reason


@pytest.mark.slow
def test_a_saved_model_is_trained_in_the_cells_precision_unless_it_holds_code(workers):
    safe, unsafe = (str(workers.root / name) for name in ("safe.keras", "unsafe.keras"))
    program = f"""{MLP}
build((28, 28, 1), 10, "softmax").save({safe!r})
keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Lambda(lambda x: x)]).save({unsafe!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    saved = NetworkSpec(saved=True)
    record = workers.run("own", definition=saved, source=safe, precision="mixed_bfloat16")
    assert (record.status, record.evidence.compute_type) == ("ok", "bfloat16")
    refused = workers.run("own", definition=saved, source=unsafe)
    assert refused.status == "failed"
    assert "Lambda" in refused.reason


@pytest.mark.slow
def test_a_package_and_a_subclassed_model_are_loaded(workers, built_in):
    package = workers.root / "zoo"
    package.mkdir()
    (package / "__init__.py").write_text("UNITS = 128")
    (package / "nets.py").write_text(
        "import keras\n"
        "from zoo import UNITS\n"
        "class Net(keras.Model):\n"
        "    def __init__(self, shape, classes):\n"
        "        super().__init__()\n"
        "        self.hidden = keras.layers.Dense(UNITS, 'relu')\n"
        "        self.head = keras.layers.Dense(classes)\n"
        "    def call(self, x):\n"
        "        return self.head(self.hidden(keras.ops.reshape(x, (-1, 784))))\n"
    )
    record = workers.run(
        "own", definition=NetworkSpec(function="zoo.nets:Net"), source=str(package)
    )
    assert record.history.val_loss == pytest.approx(built_in.history.val_loss, rel=1e-5)


@pytest.mark.slow
def test_a_keras_application_is_built_for_the_dataset(workers):
    small = NetworkSpec(application="MobileNet", args={"alpha": 0.25})
    images = synthetic([32, 32, 3], dtype="uint8", classes=5)
    record = workers.run("own", definition=small, dataset=images, batch=8, steps=2)
    assert (record.status, record.cost.parameters) == ("ok", 219_829)
    assert record.fingerprint


@pytest.mark.slow
def test_the_transformer_reads_tokens_and_counts_its_attention(workers):
    tokens = synthetic([12], dtype="int32", classes=3)
    one_block = NetworkSpec(builtin="transformer", args={"depth": 1, "width": 16})
    record = workers.run("own", definition=one_block, dataset=tokens)
    multiply_adds = 12 * (4 * 16 * 16 + 2 * 12 * 16 + 8 * 16 * 16) + 16 * 3
    assert (record.status, record.cost.forward_flops) == ("ok", 2 * multiply_adds)
