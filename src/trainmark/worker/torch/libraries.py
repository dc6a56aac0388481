"""The models that transformers, timm and torchvision know by name, fitted to the dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import Library, RunSpec

_AUTO_CLASSES = {"causal-lm": "AutoModelForCausalLM", "masked-lm": "AutoModelForMaskedLM"}


def _transformers(spec: RunSpec, folder: str, outputs: int, vocabulary: int | None) -> Any:
    import transformers

    network, data = spec.network, spec.data
    config, args = transformers.AutoConfig.from_pretrained(folder), dict(network.args)
    options = {"dtype": torch.float32, "attn_implementation": args.pop("attn_implementation", None)}
    for name in args:
        if not hasattr(config, name):  # which transformers would ignore
            known = [key for key in config.to_dict() if not key.startswith("_")]
            raise UserError(f"args: {config.model_type} has no '{name}'. {suggestion(name, known)}")
    fitted: dict[str, Any] = {"use_cache": False}
    if is_image := len(data.input_shape) == 3:
        fitted |= {"num_channels": data.input_shape[2], "image_size": data.input_shape[0]}
    if network.task == "classification":
        fitted["num_labels"] = outputs
        if data.tokens and getattr(config, "pad_token_id", None) is None:
            fitted["pad_token_id"] = data.tokens.pad  # a decoder classifies by its last real token
    settings = {name: value for name, value in fitted.items() if hasattr(config, name)} | args
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    if vocabulary:
        _check_fits(config.get_text_config(), vocabulary, data.input_shape[0])
    classifier = f"AutoModelFor{'Image' if is_image else 'Sequence'}Classification"
    auto = getattr(transformers, _AUTO_CLASSES.get(network.task, classifier))
    if not network.pretrained:
        return auto.from_config(config, **options)
    return auto.from_pretrained(folder, config=config, ignore_mismatched_sizes=True, **options)


def _check_fits(config: Any, vocabulary: int, length: int) -> None:
    """On a GPU, an index beyond a table ends in an assertion that names nothing."""
    if vocabulary > getattr(config, "vocab_size", vocabulary):
        raise UserError(
            f"The data has {vocabulary} kinds of token, and the model only {config.vocab_size}. "
            "Use the model's own tokenizer, or raise vocab_size in the network's args."
        )
    if length > (positions := getattr(config, "max_position_embeddings", None) or length) > 0:
        raise UserError(f"The model has {positions} positions. Lower sequence_length to that.")


def _timm(spec: RunSpec, folder: str, outputs: int, vocabulary: int | None) -> Any:
    import timm

    network, (*size, colours) = spec.network, _image_shape(spec)
    name = str(network.model)
    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {_nearest(name, timm.list_models())}")
    fitted: dict[str, Any] = {"num_classes": outputs, "in_chans": colours}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        fitted["img_size"] = tuple(size)
    if network.pretrained:
        fitted["pretrained_cfg_overlay"] = {"file": str(Path(folder, "model.safetensors"))}
    return timm.create_model(name, network.pretrained, **fitted | network.args)


def _torchvision(spec: RunSpec, folder: str, outputs: int, vocabulary: int | None) -> Any:
    from torchvision import models

    network, name = spec.network, str(spec.network.model).lower()
    if name not in (known := models.list_models(models)):
        raise UserError(f"torchvision has no classifier '{name}'. {_nearest(name, known)}")
    if _image_shape(spec)[2] not in (1, 3):
        raise UserError("torchvision's networks take images with one colour or three.")
    model = models.get_model(name, **{"num_classes": outputs} | network.args)
    if network.pretrained:
        own, saved = model.state_dict(), torch.load(Path(folder, "weights.pth"), weights_only=True)
        # Only the head may differ, as the classes are the dataset's.
        fitting = {k: v for k, v in saved.items() if k not in own or own[k].shape == v.shape}
        if unused := model.load_state_dict(fitting, strict=False).unexpected_keys:
            raise UserError(f"The pretrained weights of {name} do not fit it, such as {unused[0]}.")
    return model


def _image_shape(spec: RunSpec) -> tuple[int, ...]:
    if len(spec.data.input_shape) != 3:
        raise UserError(f"{spec.network.library} needs images, and '{spec.data.name}' has none.")
    return spec.data.input_shape


def _nearest(name: str, known: list[str]) -> str:
    hint = suggestion(name, known)
    return hint if hint.startswith("Did") else "Its list_models() gives the names."


# Each takes the spec, the model's folder, its number of outputs, and the data's kinds of token.
LIBRARIES: dict[Library, Callable[[RunSpec, str, int, int | None], Any]] = {
    "transformers": _transformers,
    "timm": _timm,
    "torchvision": _torchvision,
}
