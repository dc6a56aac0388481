"""The least that a hand-written tf.function loop must do, in turns: NETWORK DATA BATCH [--scores].

Each update is one fused op. Only with --scores does it keep a step's loss and accuracy.
"""

import sys
import time

import keras
import numpy as np
import tensorflow as tf
from plain_models import build, load
from turn import SHORTEST_S, Turn

name, folder, batch = sys.argv[1], sys.argv[2], int(sys.argv[3])
x, y = map(tf.constant, load(folder, "train"))
model, optimizer, loss = build(name, x.shape[1:])
weights = [variable.value for variable in model.trainable_variables]
means, squares = ([tf.Variable(tf.zeros_like(w)) for w in weights] for _ in range(2))
rate = float(optimizer.learning_rate)


def update(number: int, gradient: tf.Tensor) -> None:
    shared = {"var": weights[number].handle, "grad": gradient, "lr": rate}
    if isinstance(optimizer, keras.optimizers.SGD):
        tf.raw_ops.ResourceApplyKerasMomentum(accum=means[number].handle, momentum=0.9, **shared)
    else:
        slots = {"m": means[number].handle, "v": squares[number].handle}
        betas = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.0, "beta2_power": 0.0}
        tf.raw_ops.ResourceApplyAdam(epsilon=1e-7, **slots, **betas, **shared)


@tf.function(input_signature=[tf.TensorSpec((None, batch), tf.int64)])
def train(order: tf.Tensor) -> tf.Tensor:
    totals = tf.zeros(2)
    for indices in order:
        inputs, labels = tf.gather(x, indices), tf.gather(y, indices)
        if inputs.dtype == tf.uint8:
            inputs = tf.cast(inputs, tf.float32) / 255
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=True)
            value = loss(labels, outputs)
        for number, gradient in enumerate(tape.gradient(value, weights)):
            update(number, gradient)
        if "--scores" in sys.argv:
            hits = keras.ops.cast(keras.ops.argmax(outputs, axis=-1) == labels, "float32")
            totals += tf.stack([value, tf.reduce_mean(hits)])
    return totals


turn, steps = Turn(), 1
while True:
    started = time.perf_counter()
    train(np.random.randint(len(x), size=(steps, batch)))
    step_s = (time.perf_counter() - started) / steps
    turn.took(steps)
    steps = int(1.25 * SHORTEST_S / step_s) + 1
