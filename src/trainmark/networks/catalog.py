"""The built-in networks by name. Planning reads this, so it imports no builder."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Builtin:
    module: str  # in this package, with a build(input_shape, classes, **args)
    args: dict[str, Any] = field(default_factory=dict)
    loss: str | None = None  # a function of that module; None is cross-entropy
    has_twin: bool = True  # in networks/native/, under the same name and with the same weights


BUILTIN = {
    "mlp": Builtin("mlp"),
    "mnist-cnn": Builtin("mnist_cnn"),
    "cnn10": Builtin("cnn10"),
    "wrn-28-10": Builtin("wide_resnet"),
    "gru": Builtin("gru", has_twin=False),  # PyTorch has no layer that masks time steps
    "lstm-small": Builtin("lstm", {"units": 128}, "summed_outputs"),
    "lstm-medium": Builtin("lstm", {"units": 512}, "summed_outputs"),
    "lstm-large": Builtin("lstm", {"units": 1024}, "summed_outputs"),
    "transformer": Builtin("transformer"),
}
