"""TensorFlow's kernels with nothing around them, in turns: `matmul SIZE` or `convolutions BATCH`.

The convolutions are those of a training step of cnn10: forward, and to inputs and filters.
"""

import sys

import tensorflow as tf
from turn import Turn

# The side of the feature map, and the channels in and out.
CNN10 = [(32, 3, 64), *[(32, 64, 64)] * 2]
CNN10 += [(16, 64, 128), *[(16, 128, 128)] * 2, (8, 128, 256), *[(8, 256, 256)] * 2]

what, size = sys.argv[1], int(sys.argv[2])


@tf.function
def convolve(inputs: tf.Tensor, filters: tf.Tensor) -> list[tf.Tensor]:
    wanted = [filters] if inputs.shape[-1] == 3 else [filters, inputs]
    with tf.GradientTape() as tape:
        tape.watch(wanted)
        outputs = tf.nn.conv2d(inputs, filters, 1, "SAME")
    return tape.gradient(outputs, wanted, outputs)


if what == "matmul":
    kernel, calls = tf.function(tf.matmul), [[tf.random.uniform((size, size))] * 2]
else:
    shapes = [((size, side, side, into), (3, 3, into, out)) for side, into, out in CNN10]
    kernel, calls = convolve, [[*map(tf.random.uniform, pair)] for pair in shapes]
turn = Turn()
while True:
    for operands in calls:
        kernel(*operands)
    turn.took(1)
