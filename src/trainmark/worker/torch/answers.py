"""What the parts of a module's answer are: outputs, auxiliary heads, losses and penalties."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from trainmark.spec.errors import UserError
from trainmark.worker.torch.calling import Tensor

Path = tuple[Any, ...]  # the keys, fields and indices that lead to a tensor
Tensors = dict[Path, Tensor]
_TOTALS = ("loss", "total_loss")
_A_LOSS = re.compile(r"loss|penalt|(^|_)kl")
_A_TERM = re.compile(r"loss|penalt|cost|aux|reg|balanc|spars|commit|(^|_)(kld?|ce|nll|l1|l2)(_|$)")
OWN_LOSS = "Name a `loss` function of (targets, outputs, returned), which gets all that it returns."


@dataclass(frozen=True)
class Parts:
    outputs: Path | None = None
    heads: tuple[Path, ...] = ()  # auxiliary ones, which predict what the outputs do
    terms: tuple[Path, ...] = ()  # that are added to the loss
    has_own_loss: bool = False  # the terms are all of it
    # A number that turns up later and is not among these is a term too. None allows no more.
    known: frozenset[Path] | None = None

    def terms_in(self, found: Tensors) -> list[Tensor]:
        def is_new(path: Path, part: Tensor) -> bool:
            is_unknown = self.known is not None and path not in self.known
            return is_unknown and not part.ndim and part.requires_grad

        return [part for path, part in found.items() if path in self.terms or is_new(path, part)]


def tensors_in(answer: Any, path: Path = ()) -> Tensors:
    parts: Any = ()
    if isinstance(answer, torch.Tensor):
        return {path: answer} if answer.is_floating_point() else {}
    if isinstance(answer, Mapping):
        parts = answer.items()
    elif isinstance(answer, tuple | list):
        parts = zip(getattr(answer, "_fields", range(len(answer))), answer, strict=True)
    elif is_dataclass(answer):
        parts = [(each.name, getattr(answer, each.name)) for each in fields(answer)]
    elif not path:
        parts = getattr(answer, "__dict__", {}).items()
    return {p: x for key, part in parts for p, x in tensors_in(part, (*path, key)).items()}


def name_of(path: Path) -> str:
    return ".".join(key for key in path if isinstance(key, str)).lower()


def numbers_in(found: Tensors, rows: int, labelled: Collection[Path]) -> Tensors:
    """What could be a loss: a single number, or one for each sample."""
    return {
        path: part
        for path, part in found.items()
        if not part.ndim
        or (part.numel() == 1 and rows > 1)
        or _A_LOSS.search(name_of(path))
        or (path in labelled and part.shape == (rows,))
    }


def terms_of(numbers: Tensors, outputs: Tensor | None, labelled: Collection[Path]) -> list[Path]:
    """Those of the numbers that add up to the loss, each once. The others are for a log."""
    edges = {_edge(part): path for path, part in reversed(numbers.items()) if part.grad_fn}
    inputs = set(_upstream(outputs)) if outputs is not None else set()  # such as a temperature
    paths = [path for edge, path in reversed(edges.items()) if edge not in inputs]
    totals = [path for path in paths if path in labelled and name_of(path) in _TOTALS]
    if totals:
        paths = totals
    elif any(path in labelled and _A_TERM.search(name_of(path)) for path in paths):
        paths = [path for path in paths if _is_named_as_a_term(path)]
    paths = [p for at, p in enumerate(paths) if not _restates(numbers, p, paths[:at])]
    inside = {edge for path in paths for edge in list(_upstream(numbers[path]))[1:]}
    paths = [path for path in paths if _edge(numbers[path]) not in inside]
    for path in (path for path in paths if path not in labelled and not _is_named_as_a_term(path)):
        raise UserError(
            f"The network returns the number '{name_of(path)}', which may be a penalty or only "
            f"for a log. Put 'loss' in its name, or detach it. Or: {OWN_LOSS}"
        )
    return paths


def _is_named_as_a_term(path: Path) -> bool:
    return not name_of(path) or bool(_A_TERM.search(name_of(path)))


def _restates(numbers: Tensors, path: Path, earlier: list[Path]) -> bool:
    """Whether it is a function of one earlier number alone, as a perplexity is."""
    return any(not parameters_behind(numbers[path], _edge(numbers[other])) for other in earlier)


def heads_in(arrays: Tensors, fits: Callable[[Tensor], bool]) -> list[Path]:
    """The predictions among the arrays, without the features before them or restatements after."""
    fitting = {path: part for path, part in arrays.items() if fits(part)}
    if len(fitting) < 2:
        return list(fitting)
    behind = {path: set(_upstream(part)) for path, part in fitting.items()}
    owns = {path: set(parameters_behind(part)) for path, part in fitting.items()}
    heads: list[Path] = []
    for path, part in fitting.items():
        others = [other for other in fitting if _edge(fitting[other]) != _edge(part)]
        is_a_feature = any(_edge(part) in behind[p] and owns[p] > owns[path] for p in others)
        restates = any(_edge(fitting[p]) in behind[path] and owns[p] == owns[path] for p in others)
        is_a_copy = any(owns[path] == owns[head] for head in heads)
        is_detached = not owns[path] and any(owns.values())
        if name_of(path) == "logits" or not (is_a_feature or restates or is_a_copy or is_detached):
            heads.append(path)
    return sorted(heads, key=lambda path: (name_of(path) != "logits", "aux" in name_of(path)))


def parameters_behind(tensor: Tensor, until: Any = None) -> list[Tensor]:
    """The trainable ones that it depends on, the nearest first."""
    return [node.variable for node, _ in _upstream(tensor, until) if hasattr(node, "variable")]


def _edge(tensor: Tensor) -> tuple[Any, int]:
    return tensor.grad_fn, tensor.output_nr


def _upstream(tensor: Tensor, until: Any = None) -> Iterator[tuple[Any, int]]:
    """The edges of the graph that computed it, from its own."""
    waiting, seen = deque([_edge(tensor)]), {until}
    while waiting:
        if (edge := waiting.popleft()) not in seen and edge[0] is not None:
            seen.add(edge)
            yield edge
            waiting.extend(edge[0].next_functions)
