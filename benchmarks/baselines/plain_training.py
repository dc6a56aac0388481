"""Training as each library's own examples do it. Nothing here comes from trainmark."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

Batch = dict[str, Any]  # x, y, and mask if it is padded
Scoring = Callable[[Any, Batch], tuple[Any, Any]]  # a model's loss and accuracy
RATE, MOMENTUM, DECAY = 0.02, 0.9, 0.1


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    weights: dict[str, Any]
    test: tuple[float, float | None]
    flops: tuple[float, float]  # a sample: forward, and with the backward pass


def of_transformers(kind: str, task: str, images: bool, settings: dict[str, Any]) -> Any:
    import transformers

    name = {"causal-lm": "CausalLM", "masked-lm": "MaskedLM"}.get(task)
    name = name or ("ImageClassification" if images else "SequenceClassification")
    config = transformers.AutoConfig.for_model(kind, architectures=[], **settings)
    return getattr(transformers, f"AutoModelFor{name}").from_config(config)


def pretrained(library: str, name: str, settings: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    """A model whose weights are saved in the folder, and its transform of a PIL image."""
    if library == "transformers":
        import transformers

        model = of_transformers(name, "classification", True, settings | {"num_labels": 7})
        model.save_pretrained(folder)
        kind = type(model).__name__.replace("ForImageClassification", "ImageProcessor")
        (processor := getattr(transformers, kind)()).save_pretrained(folder)
        return model, lambda image: processor(image, return_tensors="pt").pixel_values[0]
    if library == "timm":
        import timm
        from safetensors.torch import save_file

        save_file((model := timm.create_model(name)).state_dict(), folder / "model.safetensors")
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    from torchvision import models

    weights, quickly = models.get_model_weights(name).DEFAULT, {"init_weights": False}
    state = models.get_model(name, **quickly if name == "googlenet" else {}).state_dict()
    torch.hub.set_dir(folder)
    (folder / "checkpoints").mkdir()
    for file in folder / "weights.pth", folder / "checkpoints" / Path(weights.url).name:
        torch.save(state, file)
    return models.get_model(name, weights=weights), weights.transforms()


def _accuracy(logits: Any, y: Any) -> Any:
    return (logits.argmax(1) == y).float().mean()


def by_transformers(model: Any, batch: Batch) -> tuple[Any, Any]:
    mask = {"attention_mask": batch["mask"]} if "mask" in batch else {}
    answer = model(batch["x"], labels=batch["y"], **mask)
    return answer.loss, _accuracy(answer.logits, batch["y"]) if batch["y"].ndim == 1 else None


def on_the_next_token(model: Any, batch: Batch) -> tuple[Any, None]:
    """By hand, since models differ in whether they shift their labels."""
    answer = model(batch["x"], attention_mask=batch["mask"])
    loss = functional.cross_entropy(answer.logits[:, :-1].mT, batch["y"][:, 1:])
    if getattr(answer, "aux_loss", None) is not None:
        loss = loss + model.config.router_aux_loss_coef * answer.aux_loss
    return loss, None


def on_images(model: Any, batch: Batch) -> tuple[Any, Any]:
    """The weights of the auxiliary heads are those of the two papers."""
    answer = model(batch["x"])
    logits, *heads = answer if isinstance(answer, tuple) else (answer,)
    weight = 0.3 if type(model).__name__ == "GoogLeNet" else 0.4
    losses = [weight * functional.cross_entropy(head, batch["y"]) for head in heads]
    return functional.cross_entropy(logits, batch["y"]) + sum(losses), _accuracy(logits, batch["y"])


def by_its_author(model: Any, batch: Batch) -> tuple[Any, Any]:
    takes_mask = "mask" in batch and batch["y"].ndim == 1
    return model.scored(batch["x"], batch["y"], *[batch["mask"]] if takes_mask else [])  # type: ignore[no-any-return]


def sees_ahead(model: Any, batch: Batch) -> bool:
    ids = batch["x"][:1]
    with torch.no_grad():
        one, other = (
            model.eval()(x).logits[:, :-1] for x in (ids, ids.index_fill(1, torch.tensor(-1), 3))
        )
    return not torch.allclose(one, other, rtol=0, atol=1e-6 * float(one.abs().max()))


def _optimizer(model: Any, library: str) -> Any:
    if library == "timm":
        from timm.optim import create_optimizer_v2

        return create_optimizer_v2(model, "momentum", RATE, DECAY, MOMENTUM)
    groups = [{"params": list(model.parameters())}]
    if library == "transformers":
        from transformers import Trainer

        decayed = Trainer.get_decay_parameter_names(None, model)  # type: ignore[arg-type]
        named = list(model.named_parameters())
        groups = [
            {"params": [p for name, p in named if name in decayed]},
            {"params": [p for name, p in named if name not in decayed], "weight_decay": 0.0},  # type: ignore[dict-item]
        ]
    return torch.optim.SGD(groups, RATE, MOMENTUM, weight_decay=DECAY)


def trained(
    model: Any, library: str, scoring: Scoring, batches: list[Batch], test: Batch, seed: Any
) -> Outcome:
    flops = _flops(copy.deepcopy(model).train(), scoring, batches[0])
    optimizer, losses = _optimizer(model.train(), library), []
    seed()
    for batch in batches:
        optimizer.zero_grad()
        loss, _ = scoring(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        loss, accuracy = scoring(model.eval(), test)
    tested = float(loss), None if accuracy is None else float(accuracy)
    return Outcome(losses, model.state_dict(), tested, flops)


class _Convolutions(TorchFunctionMode):
    """Each gradient of a convolution costs what its forward pass does."""

    backward_flops = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.conv1d, torch.conv2d):
            x, weight = args[:2] if len(args) > 1 else (args[0], kwargs["weight"])
            gradients = x.requires_grad + weight.requires_grad
            self.backward_flops += 2 * result.numel() * weight[0].numel() * gradients
        return result


def _flops(model: Any, scoring: Scoring, batch: Batch) -> tuple[float, float]:
    """With every fused kernel turned off, so that only plain products remain."""
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    torch.backends.mkldnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            with _Convolutions() as convolutions:
                loss, _ = scoring(model, batch)
            forward = counter.get_total_flops()
            loss.backward()
    finally:
        torch.backends.mkldnn.enabled = True
    counted = counter.get_flop_counts()["Global"].get(torch.ops.aten.convolution_backward, 0)
    total = counter.get_total_flops() - counted + convolutions.backward_flops
    return forward / len(batch["x"]), total / len(batch["x"])
