"""Replace this network with yours. trainmark passes the dataset's shape and the config's args."""

import keras
from keras import layers


def build(input_shape: tuple[int, ...], classes: int, width: int = 16) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Conv2D(width, 3, strides=2, activation="relu"),
            layers.Conv2D(2 * width, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(classes),
        ]
    )
