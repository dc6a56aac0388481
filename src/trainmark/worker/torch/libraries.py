"""The models that transformers, timm and torchvision know by name, fitted to the dataset."""

import fnmatch
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import Library, RunSpec
from trainmark.worker.outcomes import Unsupported, cause_in
from trainmark.worker.torch.draws import Forgetting
from trainmark.worker.torch.modes import is_batch_norm, seed_all
from trainmark.worker.torch.preprocessing import Preprocessing, Transform
from trainmark.worker.torch.samples import Samples
from trainmark.worker.torch.shards import hollow_out, loads_in_shards, unread_by_name

_AUTO_CLASSES = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
# By these, peft also trains a new head.
_PEFT_TASKS = {"classification": "SEQ_CLS", "causal-lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_KERNELS = ("attn_implementation", "experts_implementation")
_NO_HUB_CODE = {"trust_remote_code": False}
# Those of transformers' Trainer, which takes seconds to import.
_UNDECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
_IMAGES_LOOKED_AT = 64


@dataclass(frozen=True)
class _Wanted:
    spec: RunSpec
    folder: str
    outputs: int
    vocabulary: int | None  # the data's kinds of token
    pad: int | None  # the token that it pads with
    longest: int  # the tokens in a row of its inputs or labels
    reads_weights: bool

    @property
    def preprocesses(self) -> bool:
        network = self.spec.network
        return network.pretrained and not network.pixels and len(self.spec.data.input_shape) == 3


def library_model(
    spec: RunSpec,
    folder: str,
    samples: Samples,
    outputs: int,
    vocabulary: int | None,
    weights: bool = True,
) -> tuple[Any, Preprocessing | None, dict[str, Any], dict[str, Any]]:
    """The model, its preprocessing, what each call needs besides a batch, and unread weights."""
    network, pad = spec.network, samples.padding.token if samples.padding else None
    longest = max(samples.split.x.shape[1:2] + samples.split.y.shape[1:2])
    wanted = _Wanted(
        spec, folder, outputs, vocabulary, pad, longest, weights and network.pretrained
    )
    forgetting, unread = Forgetting(), {}
    with forgetting if loads_in_shards(spec) and not network.pretrained else nullcontext():
        model, transform = _BUILDERS[network.library](wanted)  # type: ignore[index]
    if loads_in_shards(spec):
        dtype = torch.bfloat16 if spec.cell.precision == "bfloat16" else torch.float32
        forgotten = forgetting.hand_over(model)
        unread = hollow_out(model, dtype, "cuda" if spec.shape.kind == "gpu" else "cpu") | forgotten
    if network.lora is not None:
        seed_all(spec.run_seed)
        model = _with_adapters(model, network.task, network.lora)
    named = unread_by_name(model, unread)
    preprocessing, size = None, spec.data.input_shape[:2]
    if transform:
        some: Any = samples.split.x[:_IMAGES_LOOKED_AT]
        preprocessing = Preprocessing(transform, some, network.args.get("image_size"))
        size = preprocessing.size
    can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    stretches = can_stretch and size != (getattr(model.config, "image_size", None),) * 2
    return model, preprocessing, {"interpolate_pos_encoding": True} if stretches else {}, named


def _transformers(wanted: _Wanted) -> tuple[Any, Transform | None]:
    network, data, args = wanted.spec.network, wanted.spec.data, dict(wanted.spec.network.args)
    kernels = {name: args.pop(name) for name in _KERNELS if name in args}
    import transformers

    if wanted.preprocesses:
        args.pop("image_size", None)
    config = _config(wanted, args)
    if network.task == "seq2seq":
        _fit_decoder(config, wanted.pad)
    if wanted.vocabulary:
        _check_fits(config.get_text_config(), wanted.vocabulary, wanted.longest)
    kind = "Image" if len(data.input_shape) == 3 else "Sequence"
    name = _AUTO_CLASSES.get(network.task, f"AutoModelFor{kind}Classification")
    # What starts at random is drawn in float32, so that it is the same in every precision.
    is_all_saved = network.pretrained and network.task != "classification"
    is_half = is_all_saved and wanted.spec.cell.precision == "bfloat16"
    dtype = torch.bfloat16 if is_half else torch.float32
    in_shards = loads_in_shards(wanted.spec)
    dtype = "auto" if in_shards and network.pretrained else dtype  # to convert them is to read them
    auto, options = getattr(transformers, name), {"dtype": dtype} | kernels | _NO_HUB_CODE
    try:
        if wanted.reads_weights:
            model = _with_weights(auto, wanted.folder, options | {"config": config})
        else:
            model = auto.from_config(config, **options)
    except ImportError as error:
        if not kernels:
            raise
        raise Unsupported(
            f"{cause_in(str(error))} Install the package, or name a kernel of the hub in its "
            "place, such as kernels-community/flash-attn2, whose code is then downloaded and run."
        ) from error
    text = model.config.get_text_config()
    if network.task == "classification" and getattr(text, "pad_token_id", -1) is None:
        # A decoder classifies by the last token that is not this one.
        text.pad_token_id = -1 if wanted.pad is None else wanted.pad
    if wanted.spec.cell.precision == "bfloat16" and not is_half:
        # But not its buffers, such as rotary frequencies.
        for parameter in () if in_shards else model.parameters():
            parameter.data = parameter.data.bfloat16()
        for layer in filter(is_batch_norm, model.modules()):
            layer.bfloat16()
    return model, _image_processor(wanted.folder) if wanted.preprocesses else None


def _with_adapters(model: Any, task: str, settings: dict[str, Any]) -> Any:
    """Without peft's wrapper, which only passes calls on, and hides the model's arguments."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise UserError(f"lora needs the package {error.name}. Install it.") from error

    known = [each.name for each in fields(peft.LoraConfig) if each.init]
    for name in sorted(settings.keys() - set(known)):
        raise UserError(f"lora: peft has no '{name}'. {suggestion(name, known)}")
    try:
        config = peft.LoraConfig(**{"task_type": _PEFT_TASKS.get(task)} | settings)
        return peft.get_peft_model(model, config).get_base_model()
    except (TypeError, ValueError) as error:
        kinds = ("Linear", "Conv1D")
        layers = (name for name, part in model.named_modules() if type(part).__name__ in kinds)
        names = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UserError(f"lora: {cause_in(str(error))} Its linear layers are {names}.") from error


def _config(wanted: _Wanted, args: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    network, shape = wanted.spec.network, wanted.spec.data.input_shape
    try:
        config = AutoConfig.from_pretrained(wanted.folder, **_NO_HUB_CODE)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UserError(
            "This model needs code from the hub, which is not run unasked. Load it in a `source` "
            "of your own, with trust_remote_code=True."
        ) from error
    for name in args:
        if not hasattr(config, name):  # which transformers would ignore
            known = [key for key in config.to_dict() if not key.startswith("_")]
            raise UserError(f"args: {config.model_type} has no '{name}'. {suggestion(name, known)}")
    fitted: dict[str, Any] = {"use_cache": False, "return_dict": True}
    if len(shape) == 3 and not network.pretrained:
        side = shape[0] if shape[0] == shape[1] else shape[:2]
        fitted |= {"num_channels": shape[2], "image_size": side}
    if network.task == "classification":
        fitted["num_labels"] = wanted.outputs
    if network.task == "causal-lm":  # the two switches by which an encoder becomes a decoder
        fitted |= {"is_decoder": True, "causal": True}
    settings = {name: value for name, value in fitted.items() if hasattr(config, name)} | args
    if json.loads(Path(wanted.folder, "config.json").read_bytes()).keys() == {"model_type"}:
        # Only its constructor derives the other sizes, such as a head's from the width.
        config = AutoConfig.for_model(config.model_type, **settings)
    else:
        config = AutoConfig.from_pretrained(wanted.folder, **settings | _NO_HUB_CODE)
    may_shrink = wanted.spec.shape.stands_in_for and "layers_to_transform" not in (
        network.lora or ()
    )
    if may_shrink and getattr(config, "num_hidden_layers", None):
        _keep_first_layers(config)
    config.architectures = config.architectures or []  # a task with two classes looks through them
    return config


def _keep_first_layers(config: Any) -> None:
    """A rehearsal needs each kind of layer once, and two to pass from one to the next."""
    kinds = getattr(config, "layer_types", None) or []
    count = min(config.num_hidden_layers, max([2, *(kinds.index(kind) + 1 for kind in kinds)]))
    with suppress(AttributeError, NotImplementedError):  # where it derives the number
        config.num_hidden_layers = count
        if kinds:
            config.layer_types = kinds[:count]


def _fit_decoder(config: Any, pad: int | None) -> None:
    if not config.is_encoder_decoder:
        raise UserError(f"{config.model_type} has no encoder and decoder, which seq2seq needs.")
    for name in ("pad_token_id", "decoder_start_token_id"):  # which a bare architecture may lack
        if getattr(config, name, None) is None:
            setattr(config, name, pad)


def _with_weights(auto: Any, folder: str, options: dict[str, Any]) -> Any:
    """Only the head may differ from the saved one, as the classes are the dataset's."""
    randomness = torch.get_rng_state()
    model, told = auto.from_pretrained(
        folder, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    for name, *_ in sorted(told["mismatched_keys"]):
        if name.startswith(f"{model.base_model_prefix}.") and "timm" not in name:
            raise UserError(
                f"The pretrained {name} does not have the shape that `args` give it, so it would "
                "start at random. Remove that argument, or `pretrained`."
            )
    new = {*told["missing_keys"], *(name for name, *_ in told["mismatched_keys"])}
    if new and options["dtype"] == "auto" and model.dtype != torch.float32:
        torch.set_rng_state(randomness)
        _draw_in_float32(model, new)
    return model


def _draw_in_float32(model: Any, names: set[str]) -> None:
    """transformers has drawn them in the type of the saved weights, which it marks and skips."""
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.data, parameter._is_hf_initialized = parameter.data.float(), False
    for layer in model.modules():
        layer._is_hf_initialized = False
    model.initialize_weights()


def _image_processor(folder: str) -> Transform:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(folder, **_NO_HUB_CODE)
    except (OSError, ValueError) as error:
        raise UserError(
            "The pretrained model comes with no image processor. Save one beside it, or set "
            "`pixels: scaled` on the network if it takes pixels from 0 to 1."
        ) from error
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def _check_fits(config: Any, vocabulary: int, length: int) -> None:
    """On a GPU, an index beyond a table ends in an assertion that names nothing."""
    if vocabulary > getattr(config, "vocab_size", vocabulary):
        raise UserError(
            f"The data has {vocabulary} kinds of token, and the model only {config.vocab_size}. "
            "Use the model's own tokenizer, or raise vocab_size in the network's args."
        )
    if length > (positions := getattr(config, "max_position_embeddings", None) or length) > 0:
        raise UserError(f"The model has {positions} positions. Lower sequence_length to that.")


def _timm(wanted: _Wanted) -> tuple[Any, Transform | None]:
    import timm

    network, (*size, colours) = wanted.spec.network, _image_shape(wanted.spec)
    name, args = str(network.model), dict(network.args)
    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {_nearest(name, timm.list_models())}")
    fitted: dict[str, Any] = {"num_classes": wanted.outputs, "in_chans": colours}
    if wanted.preprocesses:
        side = args.pop("image_size", None) or args.get("img_size")
        fitted["in_chans"], size = 3, [side] * 2 if side else []
    if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        fitted["img_size"] = tuple(size)
    if network.pretrained:
        fitted["pretrained_cfg_overlay"] = {"file": str(Path(wanted.folder, "model.safetensors"))}
    model = timm.create_model(name, wanted.reads_weights, **fitted | args)
    if not wanted.preprocesses:
        return model, None
    settings = timm.data.resolve_data_config({"img_size": args.get("img_size")}, model=model)
    return model, timm.data.create_transform(**settings)


def _torchvision(wanted: _Wanted) -> tuple[Any, Transform | None]:
    from torchvision import models

    network, name = wanted.spec.network, str(wanted.spec.network.model).lower()
    if name not in (known := models.list_models(models)):
        raise UserError(f"torchvision has no classifier '{name}'. {_nearest(name, known)}")
    if _image_shape(wanted.spec)[2] not in (1, 3):
        raise UserError("torchvision's networks take images with one colour or three.")
    args = {k: v for k, v in network.args.items() if k != "image_size" or not wanted.preprocesses}
    fresh = models.get_model(name, **{"num_classes": wanted.outputs} | args)
    if not network.pretrained:
        return fresh, None
    # Its builders set more than the weights, such as GoogLeNet's own scaling of the input.
    weights, file = models.get_model_weights(name).DEFAULT, Path(wanted.folder, "weights.pth")
    if not wanted.reads_weights:
        return fresh, weights.transforms() if wanted.preprocesses else None
    weights.get_state_dict = lambda *_, **__: torch.load(file, weights_only=True)
    try:
        model = models.get_model(name, weights=weights, **args)
    finally:
        del weights.get_state_dict
    for place, layer in list(model.named_modules()):
        has_weights = isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
        if has_weights and (head := fresh.get_submodule(place)).weight.shape != layer.weight.shape:
            model.set_submodule(place, head)
    return model, weights.transforms() if wanted.preprocesses else None


def _image_shape(spec: RunSpec) -> tuple[int, ...]:
    if len(spec.data.input_shape) != 3:
        raise UserError(f"{spec.network.library} needs images, and '{spec.data.name}' has none.")
    return spec.data.input_shape


def _nearest(name: str, known: list[str]) -> str:
    hint = suggestion(name, known)
    return hint if hint.startswith("Did") else "Its list_models() gives the names."


_BUILDERS: dict[Library, Callable[[_Wanted], tuple[Any, Transform | None]]] = {
    "transformers": _transformers,
    "timm": _timm,
    "torchvision": _torchvision,
}


def _is_of(library: Library, model: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def without_decay(model: Any) -> set[str]:
    """The parameters that its library's own training leaves out of weight decay."""
    parameters = dict(model.named_parameters())
    if _is_of("transformers", model) or type(model).__module__.startswith("peft."):
        from transformers.trainer_pt_utils import get_parameter_names

        return set(parameters) - set(get_parameter_names(model, [torch.nn.LayerNorm], _UNDECAYED))
    if not _is_of("timm", model):
        return set()
    patterns = ["*.bias", *getattr(model, "no_weight_decay", set)()]
    named = {name for pattern in patterns for name in fnmatch.filter(parameters, pattern)}
    return named | {name for name, each in parameters.items() if each.ndim <= 1}


@contextmanager
def countable_attention(model: Any) -> Iterator[None]:
    """Kernels from outside PyTorch hide their FLOPs, and run only in half types on a GPU."""
    own = model.config._attn_implementation if _is_of("transformers", model) else None
    is_foreign = own not in (None, "eager", "sdpa")
    if is_foreign:
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    try:
        yield
    finally:
        if is_foreign:
            model.set_attn_implementation(own)
