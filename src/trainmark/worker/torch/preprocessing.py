"""A pretrained model's own preparation of images, as a module that runs on the device.

The libraries describe theirs in many ways, so it is measured: by what it does to a few images.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainmark.spec.errors import UserError
from trainmark.worker.torch.calling import Tensor

Transform = Callable[[Any], Tensor]  # from a PIL image to what the model gets, channels first
_MODES = ("bilinear", "bicubic", "nearest-exact")
_LEAST_SIDE = 512  # of the image that shows the crop, so that its ramps are smooth


class Preprocessing(torch.nn.Module):
    """It takes pixels from 0 to 1, with their channels first."""

    order: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, transform: Transform, samples: np.ndarray, side: int | None) -> None:
        """`samples` are some of the dataset's images. `side` replaces the model's own size."""
        super().__init__()
        height, width, colours = samples.shape[1:]
        if colours not in (1, 3):
            raise UserError(
                f"Pretrained weights expect one colour or three, and the images have {colours}. "
                "Set `pixels: scaled` on the network to give them as they are."
            )
        black, *lit = (_given(transform, np.full((64, 64, 3), 255 * c)) for c in np.eye(4)[:, 1:])
        centre = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
        gains = torch.stack([each[centre] - black[centre] for each in lit], 1)
        order = gains.abs().argmax(1)  # some take blue first
        scale, offset = gains.gather(1, order[:, None])[..., None], black[centre][:, None, None]

        def as_pixels(image: np.ndarray) -> Tensor:
            return ((_given(transform, image) - offset) / scale)[order.argsort()]

        self.resized, self.corner, self.size = _geometry(as_pixels, height, width)
        noise = np.random.RandomState(0).randint(64, 192, (height, width, 3))
        wanted, given = as_pixels(noise), torch.tensor(noise / 255).float().permute(2, 0, 1)[None]
        self.mode = min(_MODES, key=lambda m: float((self._fitted(given, m) - wanted).abs().mean()))
        if side:
            self.resized, self.corner, self.size = (side, side), (0, 0), (side, side)
        self.keeps_size = self.size == (height, width)
        # Floats outside 0 to 1 are bytes, or else the user has normalized them already.
        is_float = samples.dtype.kind == "f"
        self.are_pixels = not (is_float and samples.min() < 0)
        self.brightest = 255.0 if is_float and samples.max() > 1 else 1.0
        if not self.are_pixels:
            order, scale, offset = torch.arange(3), torch.ones(3, 1, 1), torch.zeros(3, 1, 1)
            self.brightest = 1.0
        self.reorders = order.tolist() != [0, 1, 2] and colours == 3
        for name, value in ("order", order), ("scale", scale / self.brightest), ("offset", offset):
            self.register_buffer(name, value.clone(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if not self.keeps_size:
            images = self._fitted(images, self.mode)
            images = images.clamp(0, self.brightest) if self.are_pixels else images
        images = images.index_select(1, self.order) if self.reorders else images
        return torch.addcmul(self.offset, images, self.scale)

    def _fitted(self, images: Tensor, mode: str) -> Tensor:
        (top, left), (height, width) = self.corner, self.size
        images = functional.interpolate(images, self.resized, mode=mode, antialias=mode[0] == "b")
        return images[..., top : top + height, left : left + width]


def _given(transform: Transform, image: np.ndarray) -> Tensor:
    from PIL import Image

    return transform(Image.fromarray(image.round().astype(np.uint8))).float()


def _geometry(as_pixels: Callable[[np.ndarray], Tensor], height: int, width: int) -> Any:
    """The size after resizing, the crop's corner, and its size."""
    larger = -(-_LEAST_SIDE // min(height, width))
    ramps = [(np.arange(larger * side) + 0.5) / (larger * side) for side in (height, width)]
    down, across = np.meshgrid(*ramps, indexing="ij")
    # A slight tilt along the other axis makes the rounding to bytes average out.
    down, across = (5 + 245 * a + 8 * (b - 0.5) for a, b in ((down, across), (across, down)))
    seen = (255 * as_pixels(np.stack([down, across, down], -1)).numpy() - 5) / 245
    found = []
    for ramp in seen[0].mean(1), seen[1].mean(0):
        places = (np.arange(len(ramp)) + 0.5)[2:-2]
        slope, start = np.polyfit(places, ramp[2:-2], 1)
        if np.abs(slope * places + start - ramp[2:-2]).max() > 0.02 or slope <= 0 or start < -0.01:
            raise UserError(
                "The model's own preprocessing does more than resize, crop and normalize. "
                "Prepare the images yourself, and set `pixels: scaled` on the network."
            )
        resized = max(round(1 / slope), len(ramp))
        found.append((resized, min(max(round(start / slope), 0), resized - len(ramp)), len(ramp)))
    return zip(*found, strict=True)
