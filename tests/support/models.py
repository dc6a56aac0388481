"""Small models of the kinds that users bring. A test names one as the function of its source."""

import keras
import numpy as np
from keras import layers, ops


def _chain(shape, outputs, first=lambda x: x, last=lambda x: x, kind=keras.Model, **head):
    inputs = keras.Input(shape)
    hidden = layers.Dense(12, "relu")(layers.Flatten()(first(inputs)))
    return kind(inputs, last(layers.Dense(outputs, **head)(hidden)))


def plain(shape, classes):
    return _chain(shape, classes)


def one_logit(shape, classes):
    return _chain(shape, 1)


def sigmoid_op(shape, classes):
    return _chain(shape, 1, last=ops.sigmoid)


def sigmoid_by_hand(shape, classes):
    return _chain(shape, 1, last=lambda x: 1 / (1 + ops.exp(-x)))


class Wrapping(keras.Model):
    def __init__(self, inner, first=lambda x: x, last=lambda x: x):
        super().__init__()
        self.inner, self.first, self.last = inner, first, last

    def call(self, x):
        return self.last(self.inner(self.first(x)))


def sigmoid_in_a_subclass(shape, classes):
    return Wrapping(one_logit(shape, classes), last=ops.sigmoid)


def logit_that_starts_between_0_and_1(shape, classes):
    start = keras.initializers.Constant(0.5)
    return _chain(shape, 1, kernel_initializer="zeros", bias_initializer=start)


class SoftmaxUnlessTraining(Wrapping):
    def call(self, x, training=False):
        return self.inner(x) if training else ops.softmax(self.inner(x))


def softmax_unless_training(shape, classes):
    return SoftmaxUnlessTraining(plain(shape, classes))


def two_heads(shape, classes, **compiled):
    inputs = keras.Input(shape)
    model = keras.Model(inputs, [layers.Dense(classes)(inputs), layers.Dense(1)(inputs)])
    if compiled:
        model.compile(**compiled)
    return model


def autoencoder(shape, classes):
    (model := _chain(shape, shape[0])).compile(loss="mse")
    return model


def three_logits(shape, classes):
    return _chain(shape, 3)


def sigmoid_on_each(shape, classes):
    return _chain(shape, 3, last=ops.sigmoid)


def embedding(shape, classes):
    stack = [layers.Embedding(1000, 4), layers.GlobalAveragePooling1D(), layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape, dtype="int32"), *stack])


def embedding_with_adamw(shape, classes):
    model = embedding(shape, classes)
    model.compile(keras.optimizers.AdamW(0.05), "sparse_categorical_crossentropy")
    return model


def rescaling(shape, classes):
    return _chain(shape, classes, first=layers.Rescaling(1 / 255))


def dividing(shape, classes):
    return Wrapping(plain(shape, classes), first=lambda x: x / 255)


def normalizing(shape, classes):
    return _chain(shape, classes, first=layers.Normalization(mean=120.0, variance=58.0**2))


def centring(shape, classes):
    return _chain(shape, classes, first=layers.Rescaling(2, -1))


class Twice(keras.Model):
    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


class OwnLoss(keras.Model):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + 5


def two_updates(shape, classes):
    return _chain(shape, classes, kind=Twice)


def own_loss(shape, classes):
    return _chain(shape, classes, kind=OwnLoss)


def compiled(shape, classes, decay=1.0):
    model = plain(shape, classes)
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, decay)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), loss)
    return model


def nesterov(shape, classes):
    model = plain(shape, classes)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9, nesterov=True, clipnorm=0.1))
    return model


def _recurrent(shape, classes, layer, batch=None):
    return keras.Sequential([keras.Input(shape, batch_size=batch), layer, layers.Dense(classes)])


def lstm_dropout(shape, classes):
    return _recurrent(shape, classes, layers.LSTM(4, dropout=0.3))


def gru_dropout_both_ways(shape, classes):
    return _recurrent(shape, classes, layers.Bidirectional(layers.GRU(4, recurrent_dropout=0.3)))


def cell_dropout(shape, classes):
    return _recurrent(shape, classes, layers.RNN(layers.SimpleRNNCell(4, dropout=0.3)))


def stateful(shape, classes, batch=32):
    return _recurrent(shape, classes, layers.LSTM(4, stateful=True), batch)


def stateful_subclass(shape, classes):
    return Wrapping(layers.GRU(classes, stateful=True))


def rotating(shape, classes):
    return _chain(shape, classes, first=layers.RandomRotation(0.1))


def zooming(shape, classes):
    return _chain(shape, classes, first=layers.RandomZoom(0.1))


class InNumpy(layers.Layer):
    def call(self, x):
        if keras.backend.backend() == "jax":
            return ops.convert_to_tensor(np.flip(np.asarray(x), 1))
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(np.sqrt, [x], x.dtype), x.shape)

    def compute_output_shape(self, shape):
        return shape


def calling_numpy(shape, classes):
    return _chain(shape, classes, first=InNumpy())


def regularized(shape, classes):
    """With much of what Keras's examples put into a model."""
    inputs = keras.Input(shape)
    x = layers.GaussianNoise(0.1)(layers.RandomFlip()(inputs))
    x = layers.SpectralNormalization(layers.Conv2D(4, 3, strides=4))(x)
    x = layers.Reshape((-1, 4))(layers.BatchNormalization()(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 4, dropout=0.1)(x, x))
    head = layers.Dense(
        classes, kernel_regularizer="l2", activity_regularizer="l1", kernel_constraint="unit_norm"
    )
    return keras.Model(inputs, head(layers.GlobalAveragePooling1D()(x)))
