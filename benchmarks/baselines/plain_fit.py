"""Keras's fit on float arrays with default settings: NETWORK DATA BATCH [--in-turns]."""

import sys

import keras
import numpy as np
from plain_models import build, load
from turn import Turn

name, folder, batch = sys.argv[1], sys.argv[2], int(sys.argv[3])


class InTurns(keras.callbacks.Callback):
    turn = Turn()

    def on_train_batch_end(self, number: int, logs: object = None) -> None:
        self.turn.took(1)


def floats(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x.astype("float32") / 255 if x.dtype == np.uint8 else x, y


x, y = floats(*load(folder, "train"))
test = floats(*load(folder, "test"))
model, optimizer, loss = build(name, x.shape[1:])
model.compile(optimizer, loss, metrics=["accuracy"])
if "--in-turns" in sys.argv:
    model.fit(x, y, batch, epochs=10**6, verbose=0, callbacks=[InTurns()])
else:
    model.fit(x, y, batch, verbose=0, validation_data=test)
