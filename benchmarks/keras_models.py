"""Small Keras models as their authors would write and compile them, for keras_sweep.py."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, losses, ops

LOGITS = {"from_logits": True}


def same(values: Any) -> Any:
    return values


def one_hot(y: np.ndarray) -> np.ndarray:
    return np.eye(3, dtype="float32")[y]


@dataclass(frozen=True)
class Case:
    """How its author would hand the data to `fit`, and what else differs from the usual."""

    data: str = "classes"
    x: Callable[[np.ndarray], Any] = same
    y: Callable[[np.ndarray], Any] = same
    metric: str | None = None  # in the logs of `evaluate`
    loops: tuple[str, ...] = ("tuned", "fit")
    has_flops: bool = True  # that PyTorch's counter can check


CASES: dict[str, Case] = {}


def case(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        CASES[build.__name__] = Case(**settings)
        return build

    return register


def compiled(model: keras.Model, loss: Any = "logits", **settings: Any) -> keras.Model:
    loss = losses.SparseCategoricalCrossentropy(**LOGITS) if loss == "logits" else loss
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, **settings)
    return model


def mlp(shape: Any, outputs: int, end: str | None = None, kind: Any = keras.Model, **hidden: Any):
    inputs = keras.Input(shape)
    return kind(inputs, layers.Dense(outputs, end)(layers.Dense(8, "tanh", **hidden)(inputs)))


@case(metric="accuracy")
def own_function(shape, classes):
    def weighted_crossentropy(y, logits):
        return 3 * losses.sparse_categorical_crossentropy(y, logits, **LOGITS)

    return compiled(mlp(shape, classes), weighted_crossentropy, metrics=["accuracy"])


@case(y=one_hot, metric="accuracy")
def smoothed(shape, classes):
    loss = losses.CategoricalCrossentropy(label_smoothing=0.2)
    return compiled(mlp(shape, classes, "softmax"), loss, metrics=["accuracy"])


@case(y=one_hot)
def squared_error_of_classes(shape, classes):
    return compiled(mlp(shape, classes), "mse", loss_weights=2.0)


@case(y=lambda y: y[:, None])
def labels_in_a_column(shape, classes):
    def loss(y, logits):
        return losses.sparse_categorical_crossentropy(y[:, 0], logits, **LOGITS)

    return compiled(mlp(shape, classes), loss)


@case()
def summed(shape, classes):
    return compiled(
        mlp(shape, classes), losses.SparseCategoricalCrossentropy(reduction="sum", **LOGITS)
    )


@case(data="binary", metric="accuracy")
def focal(shape, classes):
    loss = losses.BinaryFocalCrossentropy(apply_class_balancing=True)
    return compiled(mlp(shape, 1, "sigmoid"), loss, metrics=["accuracy"])


@case(data="binary", metric="binary_accuracy")
def hinge(shape, classes):
    return compiled(mlp(shape, 1), "hinge", metrics=[keras.metrics.BinaryAccuracy(threshold=0)])


@case(data="binary")
def dice_of_the_batch(shape, classes):
    return compiled(mlp(shape, 1, "sigmoid"), losses.Dice())


@case(data="numbers", metric="mae")
def regression(shape, classes):
    metrics = [keras.metrics.RootMeanSquaredError(), "mae"]
    return compiled(mlp(shape, 1), losses.Huber(0.3), metrics=metrics)


def _two_heads(shape, classes):
    inputs = keras.Input(shape)
    early = layers.Dense(8, "tanh")(inputs)
    main = layers.Dense(classes, "softmax", name="main")(layers.Dense(8, "tanh")(early))
    return inputs, layers.Dense(classes, "softmax", name="aux")(early), main


@case(y=lambda y: (y, y), metric="main_accuracy")
def auxiliary_head(shape, classes):
    inputs, *heads = _two_heads(shape, classes)
    settings = {"loss_weights": [0.3, 1.0], "metrics": {"main": "accuracy"}}
    return compiled(keras.Model(inputs, heads), ["sparse_categorical_crossentropy"] * 2, **settings)


@case(y=lambda y: {"aux": one_hot(y), "main": y}, metric="main_accuracy")
def named_heads(shape, classes):
    inputs, aux, main = _two_heads(shape, classes)
    loss = {"aux": "categorical_hinge", "main": "sparse_categorical_crossentropy"}
    model = keras.Model(inputs, {"main": main, "aux": aux})
    return compiled(model, loss, metrics={"main": "accuracy"})


@case(y=lambda y: (y, y))
def head_without_a_loss(shape, classes):
    inputs, *heads = _two_heads(shape, classes)
    return compiled(keras.Model(inputs, heads), [None, "sparse_categorical_crossentropy"])


@case()
def regularized(shape, classes):
    return compiled(mlp(shape, classes, kernel_regularizer="l2", activity_regularizer="l1"))


class WithTrainingHead(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.body, self.norm = layers.Dense(8, "tanh"), layers.BatchNormalization()
        self.head, self.decoder = layers.Dense(classes), layers.Dense(6)

    def build(self, shape):
        self.decoder.build((None, 8))

    def call(self, x, training=False):
        hidden = self.norm(self.body(x), training=training)
        if training:
            self.add_loss(ops.mean((self.decoder(hidden) - x) ** 2))
        return self.head(hidden)


@case()
def loss_only_in_training(shape, classes):
    return compiled(WithTrainingHead(classes))


class Autoencoder(keras.Model):
    def __init__(self, shape):
        super().__init__()
        self.inner = mlp(shape, shape[0])

    def call(self, x):
        again = self.inner(x)
        self.add_loss(ops.mean((again - x) ** 2))
        return again


@case()
def added_loss_alone(shape, classes):
    return compiled(Autoencoder(shape), None)


@case(data="tags", metric="accuracy")
def masked_tagger(shape, classes):
    stack = [layers.Embedding(20, 4, mask_zero=True), layers.Dense(4, "tanh")]
    model = keras.Sequential([keras.Input(shape, dtype="int32"), *stack, layers.Dense(4)])
    return compiled(model, metrics=["accuracy"])


@case(data="text", x=lambda ids: np.where(ids == 256, 0, ids))
def text_with_mask_zero(shape, classes):
    stack = [layers.Embedding(258, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    return compiled(keras.Sequential([keras.Input(shape, dtype="int32"), *stack, layers.Dense(2)]))


@case(data="text", x=lambda ids: {"token_ids": ids, "padding_mask": ids != 256})
def text_with_a_mask_input(shape, classes):
    ids = keras.Input(shape, dtype="int32", name="token_ids")
    mask = keras.Input(shape, dtype="bool", name="padding_mask")
    x = layers.Embedding(258, 4)(ids)
    x = layers.MultiHeadAttention(2, 3)(x, x, attention_mask=mask[:, None, :])
    inputs = {"token_ids": ids, "padding_mask": mask}
    return compiled(keras.Model(inputs, layers.Dense(classes)(x[:, 0])))


@case(data="images", x=lambda x: x / np.float32(255))
def frozen_backbone(shape, classes):
    backbone = keras.Sequential([layers.Conv2D(4, 3, 4), layers.BatchNormalization()])
    stack = [backbone, layers.Conv2D(4, 3, 2), layers.Flatten(), layers.Dense(classes)]
    model = keras.Sequential([keras.Input(shape), *stack])
    backbone.trainable = False
    return compiled(model)


@case()
def frozen_middle_and_stopped_gradient(shape, classes):
    inputs = keras.Input(shape)
    trained = layers.Dense(8, trainable=False)(layers.Dense(16, "tanh")(inputs))
    stopped = ops.stop_gradient(layers.Dense(8)(inputs))
    return compiled(keras.Model(inputs, layers.Dense(classes)(trained + stopped)))


@case()
def decay_without_biases(shape, classes):
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=2.0, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    (model := mlp(shape, classes)).compile(optimizer, losses.SparseCategoricalCrossentropy(True))
    return model


@case()
def some_weights_in_bfloat16(shape, classes):
    return compiled(mlp(shape, classes, dtype="bfloat16"))


@case(y=one_hot)
def saved(shape, classes):
    path = Path(tempfile.mkdtemp(), "model.keras")
    compiled(mlp(shape, classes, "softmax"), "categorical_focal_crossentropy").save(path)
    return keras.saving.load_model(path)


@case(data="images", x=lambda x: keras.applications.mobilenet.preprocess_input(np.float32(x)))
def pretrained(shape, classes):
    settings = {"alpha": 0.25, "dropout": 0.0, "weights": None, "classifier_activation": None}
    return compiled(keras.applications.MobileNet(shape, classes=classes, **settings))


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) + ops.mean(y_pred**2)


@case(loops=("fit",), has_flops=False)
def own_compute_loss(shape, classes):
    return compiled(mlp(shape, classes, kind=OwnLoss))


class OwnSteps(keras.Model):
    """It returns each batch's own loss, where Keras's step returns a running mean."""

    def compile(self, optimizer, factor):
        super().compile(optimizer, losses.SparseCategoricalCrossentropy(**LOGITS))
        self.factor = factor

    def train_step(self, *state_and_data):
        if keras.backend.backend() == "jax":
            return super().train_step(*state_and_data)
        ((x, y),) = state_and_data
        loss = self.compute_loss(x, y, self(x))
        super().train_step((x, y))
        return {"loss": loss}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.factor * super().compute_loss(x, y, y_pred)


@case(loops=("fit",), has_flops=False)
def own_steps(shape, classes):
    (model := mlp(shape, classes, kind=OwnSteps)).compile(keras.optimizers.SGD(0.05), factor=2)
    return model
