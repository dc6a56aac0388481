"""Padded token ids: telling a model where the padding is, in the way that it expects."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import ops, tree

from trainmark.job import Job
from trainmark.spec.run import RunSpec
from trainmark.worker.feed import Split
from trainmark.worker.keras.compiled import own_method
from trainmark.worker.keras.models import every_layer
from trainmark.worker.outcomes import Unsupported

MASK = "attention_mask"
_WITH_MASK = "with_mask_input"


def _masks_zero(model: keras.Model) -> bool:
    return any(getattr(layer, "mask_zero", False) for layer in every_layer(model))


def _pad(spec: RunSpec) -> int:
    return (spec.data.tokens and spec.data.tokens.pad) or 0


def _mask_of(job: Job, split: str, samples: int) -> np.ndarray:
    names = job.spec.data.inputs
    return Split.open(Path(job.data_dir), split, samples, len(names)).more[names.index(MASK) - 1]


def with_padding_marked(model: keras.Model, job: Job, name: str, split: Split) -> Split:
    """A step gets one array, so the ids themselves say what is padding."""
    takes_mask = model.name == _WITH_MASK
    if MASK not in job.spec.data.inputs or not (takes_mask or _masks_zero(model)):
        return split
    ids = np.asarray(split.x, np.int32)
    if _masks_zero(model):  # a real token 0 takes the id that padding no longer needs
        ids = np.where(ids == 0, _pad(job.spec), ids)
    return Split(np.where(_mask_of(job, name, len(ids)), ids, -1 if takes_mask else 0), split.y)


def with_mask_input(model: keras.Model, spec: RunSpec) -> keras.Model:
    """A model of token ids and a mask becomes one of ids that are -1 where they are padding."""
    inputs = (getattr(model, "inputs", None) if model.built else None) or []
    if len(inputs) < 2:
        return model
    masks = [each for each in inputs if "mask" in each.name.lower()]
    is_text = len(spec.data.input_shape) == 1 and (spec.data.tokens or MASK in spec.data.inputs)
    if not is_text or (len(inputs), len(masks)) != (2, 1):
        raise Unsupported("A Keras model gets one input, or token ids and an input named `mask`.")
    if method := own_method(model, "train_step", "test_step", "compute_loss"):
        raise Unsupported(f"A model with its own {method} gets one input, and this one has two.")
    marked = keras.Input(spec.data.input_shape, inputs[0].shape[0], "int32")
    ids = ops.where(marked >= 0, marked, 0 if _masks_zero(model) else _pad(spec))
    mask = ops.cast(marked >= 0, masks[0].dtype)
    given = tree.map_structure(lambda each: mask if each is masks[0] else ids, model.input)
    whole = keras.Model(marked, model(given), name=_WITH_MASK)
    for name in ("compiled", "optimizer", "_compile_loss", "_compile_metrics"):
        vars(whole)[name] = getattr(model, name, None)
    return whole


def unmasked(model: keras.Model, spec: RunSpec) -> Iterator[str]:
    if MASK in spec.data.inputs and not _masks_zero(model) and model.name != _WITH_MASK:
        yield "The model has neither `mask_zero` nor an input for a mask, so it reads the padding."


def tokens_a_sample(job: Job) -> float | None:
    """On average over the training split, without padding."""
    data = job.spec.data
    if MASK not in data.inputs:
        return data.input_shape[0] if data.tokens else None
    return float(np.count_nonzero(_mask_of(job, "train", data.train_samples)) / data.train_samples)
