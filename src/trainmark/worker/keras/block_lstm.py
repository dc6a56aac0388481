"""Running a Keras LSTM layer, with its own weights, on TensorFlow's fused block op."""

from typing import Any

import keras
import tensorflow as tf

from trainmark.worker.outcomes import Unsupported


def use_block_kernel(layer: keras.Layer) -> None:
    if not isinstance(layer, keras.layers.LSTM):
        raise Unsupported(f"The block kernel exists for LSTM layers, not {type(layer).__name__}.")
    cell, activations = layer.cell, keras.activations
    standard = (cell.activation, cell.recurrent_activation) == (
        activations.tanh,
        activations.sigmoid,
    )
    if not standard or not cell.use_bias or cell.dropout or cell.recurrent_dropout:
        raise Unsupported("The block LSTM op needs the usual activations, a bias and no dropout.")

    def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        if any(part is not None for part in keras.tree.flatten(mask)):
            raise Unsupported("The block LSTM op takes no mask.")
        steps = tf.transpose(sequences, (1, 0, 2))
        if layer.go_backwards:
            steps = steps[::-1]
        weights = tf.concat([cell.kernel, cell.recurrent_kernel], axis=0)
        h, c = initial_state
        states, outputs = _block_lstm(steps, h, c, weights, cell.bias)
        return outputs[-1], tf.transpose(outputs, (1, 0, 2)), [outputs[-1], states[-1]]

    layer.inner_loop = inner_loop


def _block_lstm(steps: Any, h: Any, c: Any, weights: Any, bias: Any) -> tuple[Any, Any]:
    """BlockLSTMV2 would take Keras's gate order as it is, but is given V1's gradient."""
    no_peephole = tf.zeros(h.shape[-1], steps.dtype)
    result = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(steps, tf.int64)[0],
        x=steps,
        cs_prev=c,
        h_prev=h,
        w=_in_block_order(weights),
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=_in_block_order(bias),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    return result.cs, result.h


def _in_block_order(gates: Any) -> Any:
    i, f, c, o = tf.split(gates, 4, axis=-1)
    return tf.concat([i, c, f, o], axis=-1)
