"""The ways in which a batch can reach a module."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.torch.samples import MASK, Padding

Tensor = Any
Slot = str | None  # the argument that an array is given as; None if it is not given
_LABELS = ("labels", "label", "targets", "target", "y", "y_true")
_ASKS_FOR_A_MASK = re.compile(r"(\w+_)?masks?|(\w+_)?(lengths?|lens)")
_PLAIN = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
IN_ORDER = "*"
# Each takes a mask that is true for the tokens.
MASK_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "1 for tokens": lambda real: real.long(),
    "True for tokens": lambda real: real,
    "1.0 for tokens": lambda real: real.float(),
    "True for padding": lambda real: ~real,
    "1 for padding": lambda real: (~real).long(),
    "lengths": lambda real: real.sum(1),
}


@dataclass(frozen=True)
class Calling:
    slots: tuple[Slot, ...]
    labels: Slot = None
    as_one_dict: bool = False
    padding: Padding | None = None
    mask_form: str | None = None  # None gives the mask as it is stored
    pad_token: int | None = None  # the model's own, where the data pads with another
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def gives_mask(self) -> bool:
        return bool(self.padding and self.slots[self.padding.array])

    def __call__(self, model: Any, labels: Tensor, inputs: list[Tensor]) -> Any:
        if (padding := self.padding) and (self.mask_form or self.pad_token is not None):
            real = inputs[padding.array] != padding.marked_by
            if self.mask_form:
                inputs[padding.array] = MASK_FORMS[self.mask_form](real)
            if self.pad_token is not None:
                inputs[0] = inputs[0].where(real, self.pad_token)
        pairs = list(zip(self.slots, inputs, strict=True))
        named = {slot: x for slot, x in pairs if slot and slot != IN_ORDER}
        more = {**self.settings, self.labels: labels} if self.labels else self.settings
        if self.as_one_dict:
            return model(named, **more)
        return model(*[x for slot, x in pairs if slot == IN_ORDER], **named, **more)


def callings_of(model: Any, spec: RunSpec, padding: Padding | None) -> list[Calling]:
    """Those that its `forward` may mean, the likeliest first."""
    parameters = inspect.signature(model.forward).parameters
    if spec.network.library == "transformers":
        return [_of_transformers(model, parameters, spec, padding)]
    names = spec.data.inputs or ("",)
    slots = _slots(names, parameters, padding)
    taken = {*slots, *list(parameters)[: slots.count(IN_ORDER)]}
    labels = next((name for name in _LABELS if name in parameters and name not in taken), None)
    if labels and spec.network.loss and parameters[labels].default is not inspect.Parameter.empty:
        labels = None
    plain = Calling(slots, labels, padding=padding)
    if None in slots:
        as_a_dict = replace(plain, slots=names, as_one_dict=True)
        lacks_only_the_mask = padding and slots.count(None) == 1 and not slots[padding.array]
        return [plain, as_a_dict] if lacks_only_the_mask else [as_a_dict]
    if not padding:
        return [plain]
    slot = str(slots[padding.array])
    forms = _mask_forms(slot, names[padding.array])
    return [replace(plain, mask_form=form) for form in forms]


def _slots(names: tuple[str, ...], parameters: Any, padding: Padding | None) -> tuple[Slot, ...]:
    """By name where `forward` has it, and the others in order."""
    kinds = {each.kind for each in parameters.values()}
    free = [
        name
        for number, (name, each) in enumerate(parameters.items())
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and name not in names
        if name != "labels" or not number
    ]
    slots: list[Slot] = []
    for number, name in enumerate(names):
        is_mask = bool(padding and number == padding.array)
        required = [p for p in free if parameters[p].default is inspect.Parameter.empty]
        if name in parameters:
            slot: Slot = name
        elif is_mask:
            # `mask` and `attn_mask` beside a mask for padding are for pairs of positions.
            masks = sorted(filter(_ASKS_FOR_A_MASK.fullmatch, free), key=lambda p: "pad" not in p)
            slot = next(iter([*masks, *(p for p in required if p not in _LABELS)]), None)
            slot = slot or (name if inspect.Parameter.VAR_KEYWORD in kinds else None)
        else:
            slot = next((p for p in free if p in required or p not in _LABELS), None)
            slot = slot or (IN_ORDER if inspect.Parameter.VAR_POSITIONAL in kinds else None)
        free = [other for other in free if other != slot]
        # The first goes by position, so that hooks see it.
        is_next = slot == next(iter(parameters), None) and not number
        is_plain = slot in parameters and parameters[slot].kind in _PLAIN
        is_unnamed = is_plain and parameters[slot].kind == inspect.Parameter.POSITIONAL_ONLY
        slots.append(IN_ORDER if is_unnamed or (is_next and is_plain) else slot)
    return tuple(slots)


def _mask_forms(slot: str, stored_as: str) -> list[str | None]:
    if re.search("len", slot):
        return ["lengths"]
    for_tokens, for_padding = [*MASK_FORMS][:3], [*MASK_FORMS][3:5]
    if slot == MASK:
        return [*for_tokens]
    forms = [*for_padding, *for_tokens] if "pad" in slot else [*for_tokens, *for_padding]
    return [None, *forms] if slot == stored_as else [*forms]


def _of_transformers(model: Any, known: Any, spec: RunSpec, padding: Padding | None) -> Calling:
    """Its `forward` takes any name, and ignores those that it does not know."""
    slots: list[Slot] = []
    for number, name in enumerate(spec.data.inputs or ("",)):
        if padding and number == padding.array:
            # transformers keeps packed documents apart by their positions, unless it gets a mask.
            slots.append(MASK if MASK in known and spec.data.layout != "packed" else None)
        elif name in known or not number:
            slots.append(name if name in known else model.main_input_name)
        elif spec.data.layout == "packed":
            raise UserError(f"{type(model).__name__} takes no positions. Turn `packing` off.")
        else:
            raise UserError(
                f"{type(model).__name__} takes no '{name}'. Remove it from the dataset's `inputs`."
            )
    own_pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    pads_otherwise = padding and padding.token is not None and own_pad not in (None, padding.token)
    return Calling(
        tuple(slots),
        None if spec.network.task == "classification" else "labels",
        padding=padding,
        mask_form="1 for tokens" if padding else None,
        # Decoders find the last token by it, and RoBERTa the positions.
        pad_token=own_pad if pads_otherwise and own_pad >= 0 else None,  # type: ignore[operator]
    )
