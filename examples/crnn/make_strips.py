"""Join the embedded Fashion-MNIST images side by side into strips for the reader.

python examples/crnn/make_strips.py [OUT.npz]
"""

import sys
from pathlib import Path

import numpy as np

from trainmark.paths import ASSETS

SIDE = 28
FEWEST, MOST = 2, 4  # images in a strip
STRIPS = {"train": 3200, "test": 500}


def join(
    images: np.ndarray, labels: np.ndarray, count: int, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """A strip's target lists its classes from 1, padded with 0, which is CTC's blank."""
    strips = np.zeros((count, SIDE, SIDE * MOST, 1), np.uint8)
    targets = np.zeros((count, MOST), np.int32)
    for strip, target in zip(strips, targets, strict=True):
        chosen = random.randint(len(images), size=random.randint(FEWEST, MOST + 1))
        row = np.hstack(images[chosen])
        left = random.randint(strip.shape[1] - row.shape[1] + 1)
        strip[:, left : left + row.shape[1]] = row
        target[: len(chosen)] = labels[chosen] + 1
    return strips, targets


if __name__ == "__main__":
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("strips.npz")
    sample = np.load(ASSETS / "resources" / "fashion-mnist-sample.npz")
    random = np.random.RandomState(0)  # its stream is the same in every NumPy release
    arrays = {}
    # Test strips are joined from test images, so the reader has seen no part of them.
    for split, count in STRIPS.items():
        x, y = f"x_{split}", f"y_{split}"
        arrays[x], arrays[y] = join(sample[x], sample[y], count, random)
    np.savez_compressed(out, **arrays)
    print(f"Wrote {out}")
