"""Modules that vary in what they take and return. Each knows how its author would score it."""

from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

BINARY = ("logit", "flat logit", "sigmoid", "written-out sigmoid", "log-sigmoid")
TRAITS: dict[str, tuple[str, ...]] = {
    "container": ("tuple", "list", "dict", "named tuple", "dataclass", "object", "nested"),
    "form": ("logits", "softmax", "log-softmax", "softmax in a test", *BINARY),
    "own_loss": ("none", "none", "none", "always", "in training", "alone", "per sample"),
    "labels": ("labels", "targets", "y"),
    "penalty": ("none", "one", "two", "in training"),
    "head": ("none", "in training", "always", "first"),
    "extra": ("none", "features first", "restated", "accuracy", "perplexity", "temperature"),
    "body": ("plain", "batch norm", "dropout", "frozen", "unused", "zero head", "layer drop"),
}
LANGUAGE_TRAITS: dict[str, tuple[str, ...]] = {
    "loss": ("none", "shifted", "unshifted", "skips -1", "from its input", "alone", "late input"),
    "mixer": ("attention", "lstm", "convolution", "zero head"),
    "penalty": ("none", "one"),
    "form": ("logits", "log-softmax", "flat"),
}
LEAKS = ("attention ahead", "convolution ahead", "ahead in a test")
MASKS = ("attention_mask", "mask", "inverted mask", "src_key_padding_mask", "padding_mask")
MASKS += ("lengths", "kwargs", "dict")  # type: ignore[assignment]


def _boxed(container: str, parts: dict[str, Any]) -> Any:
    values = list(parts.values())
    if len(parts) == 1 and container in ("tuple", "list"):
        return values[0]
    return {
        "tuple": lambda: tuple(values),
        "list": lambda: values,
        "dict": lambda: parts,
        "named tuple": lambda: namedtuple("Answer", parts)(**parts),  # type: ignore[misc]
        "dataclass": lambda: make_dataclass("Answer", parts)(**parts),
        "object": lambda: SimpleNamespace(**parts),
        "nested": lambda: (values[0], {name: parts[name] for name in list(parts)[1:]}),
    }[container]()


class Classifier(nn.Module):
    def __init__(self, features: int, classes: int, **traits: str) -> None:
        super().__init__()
        self.traits = t = SimpleNamespace(**traits)
        width = classes if t.extra == "features first" else 6  # so that they look like logits
        outputs = 1 if t.form in BINARY else classes
        between = {"batch norm": nn.BatchNorm1d(8), "dropout": nn.Dropout(0.3)}
        self.stem = nn.Sequential(nn.Linear(features, 8), between.get(t.body, nn.Identity()))
        self.stem.requires_grad_(t.body != "frozen")
        self.layerdrop = 0.5
        self.block, self.neck = nn.Linear(8, 8), nn.Linear(8, width)
        self.out = nn.Linear(width, outputs)
        self.side = nn.Linear(8, outputs) if t.head != "none" or t.body == "unused" else None
        self.warmth = nn.Parameter(torch.zeros(())) if t.extra == "temperature" else None
        for parameter in self.out.parameters() if t.body == "zero head" else ():
            nn.init.zeros_(parameter)

    def _formed(self, z: Any) -> Any:
        return {
            "softmax": lambda: z.softmax(1),
            "log-softmax": lambda: z.log_softmax(1),
            "softmax in a test": lambda: z if self.training else z.softmax(1),
            "flat logit": lambda: z[:, 0],
            "sigmoid": lambda: z.sigmoid(),
            "written-out sigmoid": lambda: 1 / (1 + (-z).exp()),
            "log-sigmoid": lambda: functional.logsigmoid(z),
        }.get(self.traits.form, lambda: z)()

    def _entropy(self, z: Any, y: Any) -> Any:
        smoothing = 0.0 if self.traits.own_loss == "none" else 0.2
        z = torch.cat([torch.zeros_like(z), z], 1) if z.shape[1] == 1 else z
        return functional.cross_entropy(z, y, reduction="none", label_smoothing=smoothing)

    def _inside(self, x: Any, as_in_training: bool) -> Any:
        t, early = self.traits, self.stem(x).tanh()
        is_dropped = t.body == "layer drop" and self.training and torch.rand(()) < self.layerdrop
        hidden = self.neck(early if is_dropped else early + self.block(early)).tanh()
        warmth = None if self.warmth is None else self.warmth.exp()
        z = self.out(hidden) if warmth is None else self.out(hidden) * warmth
        count = {"none": 0, "one": 1, "two": 2, "in training": int(as_in_training)}[t.penalty]
        penalties = [0.3 * hidden.square().mean(), 0.1 * hidden.abs().mean()][:count]
        has_head = t.head == "always" or (t.head != "none" and as_in_training)
        side = self.side(early) if has_head and self.side else None
        return SimpleNamespace(hidden=hidden, z=z, penalties=penalties, side=side, warmth=warmth)

    def _total(self, inside: Any, y: Any, with_head: bool) -> Any:
        total = self._entropy(inside.z, y) + sum(inside.penalties)
        has_head = with_head and inside.side is not None
        return total + 0.4 * self._entropy(inside.side, y) if has_head else total

    def answer(self, x: Any, y: Any) -> Any:
        t, inside = self.traits, self._inside(x, self.training)
        parts = {"features": inside.hidden} if t.extra == "features first" else {}
        side = {} if inside.side is None else {"second": self._formed(inside.side)}
        main = {"prediction": self._formed(inside.z)}
        parts |= side | main if t.head == "first" else main | side
        parts |= {f"penalty_{n}": penalty for n, penalty in enumerate(inside.penalties)}
        if t.extra == "restated":
            parts["doubled"] = 2 * main["prediction"]
        if t.extra == "temperature":
            parts["temperature"] = inside.warmth
        if t.extra == "accuracy":
            parts["accuracy"] = (inside.z > 0).float().mean()
        if t.own_loss in ("always", "per sample") or (t.own_loss != "none" and self.training):
            total = self._total(inside, y, with_head=True)
            loss = total if t.own_loss == "per sample" else total.mean()
            parts = {"loss": loss} | ({} if t.own_loss == "alone" else parts)
            parts |= {"perplexity": loss.exp()} if t.extra == "perplexity" else {}
        return _boxed(t.container, parts)

    def scored(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The loss and the accuracy."""
        own = self.traits.own_loss
        inside = self._inside(x, self.training or own in ("in training", "alone"))
        guesses = inside.z[:, 0] > 0 if inside.z.shape[1] == 1 else inside.z.argmax(1)
        loss = self._total(inside, y, self.training or own != "none").mean()
        return loss, (guesses == y).float().mean()


class Unlabelled(Classifier):
    def forward(self, x: Any) -> Any:
        return self.answer(x, None)


class Labels(Classifier):
    def forward(self, x: Any, labels: Any = None) -> Any:
        return self.answer(x, labels)


class Targets(Classifier):
    def forward(self, x: Any, targets: Any) -> Any:
        return self.answer(x, targets)


class Y(Classifier):
    def forward(self, x: Any, y: Any = None) -> Any:
        return self.answer(x, y)


def classifier(shape: tuple[int], classes: int, **traits: str) -> nn.Module:
    kinds = {"labels": Labels, "targets": Targets, "y": Y}
    is_unlabelled = traits["own_loss"] == "none" and traits["labels"] != "labels"
    return (Unlabelled if is_unlabelled else kinds[traits["labels"]])(shape[0], classes, **traits)


class Language(nn.Module):
    def __init__(self, vocabulary: int, **traits: str) -> None:
        super().__init__()
        self.traits = t = SimpleNamespace(**traits)
        self.embed, self.out = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        kinds = {
            "lstm": nn.LSTM(8, 8, batch_first=True),
            "convolution": nn.Conv1d(8, 8, 3, groups=2),
        }
        self.mixer = kinds.get(t.mixer.split()[0], nn.Linear(8, 8))
        if t.mixer == "zero head":
            nn.init.zeros_(self.out.weight)

    def _inside(self, ids: Any) -> tuple[Any, Any]:
        mixer, h = self.traits.mixer, self.embed(ids)
        if mixer == "lstm":
            h = self.mixer(h)[0]
        elif mixer.startswith("convolution"):
            h = self.mixer(functional.pad(h.mT, (2, 0) if mixer == "convolution" else (1, 1))).mT
        else:
            is_causal = mixer not in LEAKS or (mixer == "ahead in a test" and self.training)
            q = self.mixer(h)[:, None]
            h = h + functional.scaled_dot_product_attention(q, q, q, is_causal=is_causal)[:, 0]
        return self.out(h), 0.2 * h.square().mean() if self.traits.penalty == "one" else None

    def answer(self, ids: Any, labels: Any) -> Any:
        t = self.traits
        if t.loss == "late input":
            ids = functional.pad(ids[:, :-1], (1, 0))
        z, penalty = self._inside(ids)
        forms = {"logits": z, "log-softmax": z.log_softmax(-1), "flat": z.flatten(0, 1)}
        if t.loss == "none":
            return forms[t.form] if penalty is None else (forms[t.form], penalty)
        if t.loss in ("shifted", "from its input", "alone"):
            z, labels = z[:, :-1], labels[:, 1:]
        skipped = -1 if t.loss == "skips -1" else -100
        loss = functional.cross_entropy(z.flatten(0, 1), labels.flatten(), ignore_index=skipped)
        loss = loss if penalty is None else loss + penalty
        return loss if t.loss == "alone" else (forms[t.form], loss)

    def forward(self, ids: Any, targets: Any = None) -> Any:
        return self.answer(ids, targets)

    def scored(self, ids: Any, labels: Any) -> tuple[Any, None]:
        if self.traits.loss == "late input":
            return self.answer(ids, labels)[1], None
        z, penalty = self._inside(ids)
        loss = functional.cross_entropy(z[:, :-1].mT, labels[:, 1:])
        return loss if penalty is None else loss + penalty, None


class SelfLabelling(Language):
    def forward(self, ids: Any) -> Any:  # type: ignore[override]
        return self.answer(ids, ids)


def language(shape: tuple[int], vocabulary: int, **traits: str) -> nn.Module:
    return (SelfLabelling if traits["loss"] == "from its input" else Language)(vocabulary, **traits)


class Masked(nn.Module):
    """Its `forward` is one of the methods below."""

    def __init__(self, classes: int, mask: str) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(64, 8), nn.Linear(8, classes)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.forward = getattr(self, "by_" + mask.replace(" ", "_"))  # type: ignore[method-assign]

    def _logits(self, ids: Any, is_padding: Any) -> Any:
        h = self.embed(ids)
        if is_padding is None:
            return self.out(self.layer(h).mean(1))
        return self.out(self.layer(h, src_key_padding_mask=is_padding)[:, 0])

    def by_attention_mask(self, ids: Any, attention_mask: Any = None) -> Any:
        return self._logits(ids, None if attention_mask is None else ~attention_mask)

    def by_mask(self, ids: Any, hidden: Any = None, mask: Any = None) -> Any:
        return self._logits(ids, None if mask is None else mask == 0)

    def by_inverted_mask(self, ids: Any, mask: Any) -> Any:
        return self._logits(ids, mask)

    def by_src_key_padding_mask(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None
    ) -> Any:
        return self._logits(src, src_key_padding_mask)

    def by_padding_mask(self, ids: Any, padding_mask: Any = None) -> Any:
        return self._logits(ids, padding_mask == 0)

    def by_lengths(self, ids: Any, lengths: Any) -> Any:
        return self._logits(ids, torch.arange(ids.shape[1]) >= lengths[:, None])

    def by_kwargs(self, ids: Any, **more: Any) -> Any:
        return self._logits(ids, more["attention_mask"] == 0)

    def by_dict(self, batch: dict[str, Any]) -> Any:
        return self._logits(batch["input_ids"], batch["attention_mask"] == 0)

    def scored(self, ids: Any, y: Any, mask: Any) -> tuple[Any, Any]:
        z = self._logits(ids, mask == 0)
        return functional.cross_entropy(z, y), (z.argmax(1) == y).float().mean()


def masked(shape: Any, classes: int, mask: str) -> nn.Module:
    return Masked(classes, mask)
