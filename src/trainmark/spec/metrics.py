"""What a network's metric is called, and which way is better."""

import re
from dataclasses import dataclass
from typing import Literal

Direction = Literal["above", "below"]
ACCURACY = "accuracy"
# The losses and metrics that a PyTorch module can name without defining them.
NATIVE_SCORES = (
    *(ACCURACY, "cross_entropy", "binary_crossentropy", "huber"),
    *("mse", "mean_squared_error", "mae", "mean_absolute_error"),
)

# By the words of Keras's metrics, and the usual names of users' own.
_WORDS: dict[Direction, str] = {
    "above": "accuracy acc precision recall f1 fbeta auc iou dice r2 similarity correlation "
    "bleu rouge psnr ssim",
    "below": "error errors err loss mse mae mape msle rmse crossentropy entropy hinge huber cosh "
    "logcosh poisson divergence kld distance perplexity nll wer cer",
}


def direction_of(metric: str | None) -> Direction | None:
    """The side of a target that is better, or None if the name does not tell."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", metric or ACCURACY)
    words = set(re.findall(r"[a-z0-9]+", spaced.lower()))
    found = [direction for direction, known in _WORDS.items() if words & set(known.split())]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Target:
    metric: float
    direction: Direction | None = None  # None is the metric's own, or else above

    def direction_for(self, metric: str | None) -> Direction:
        return self.direction or direction_of(metric) or "above"

    def is_reached(self, value: float, metric: str | None) -> bool:
        is_below = self.direction_for(metric) == "below"
        return value <= self.metric if is_below else value >= self.metric
