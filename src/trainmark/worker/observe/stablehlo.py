"""What the program that JAX hands to XLA asks of a device."""

import re

from trainmark.worker.observe.profile import type_name

_CALL = re.compile(r"stablehlo\.custom_call @(\w+)")
_HEAVY = re.compile(
    r"stablehlo\.(?:dot_general|convolution|custom_call @\w+dnn_rnn)(.*) : \(tensor<(?:\d+x)*(\w+)>"
)


def compute_types(program: str, has_tf32: bool) -> list[str]:
    """One for each heavy op. A card with TF32 uses it unless the highest precision is asked for."""
    return [
        "tf32" if has_tf32 and operand == "f32" and _may_round(options) else type_name(operand)
        for options, operand in _HEAVY.findall(program)
    ]


def _may_round(options: str) -> bool:
    return bool(re.search(r"\b(DEFAULT|HIGH)\b", options))


def library_calls(program: str) -> list[str]:
    """Such as cudnn_rnn_ffi. A trace shows them only as `custom-call`."""
    return sorted(set(_CALL.findall(program)))
