"""Trains many models twice, by trainmark and by a plain loop, and names every difference.

    python -m benchmarks.model_sweep [--quick] [--only TEXT ...]

Both start from the same weights and take the same batches. They must agree on each step's loss,
each weight's update, the test loss and accuracy, and the tokens and FLOPs of a sample.
"""

import argparse
import copy
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.baselines import generated_modules as generated
from benchmarks.baselines import plain_training as plain
from benchmarks.harness import Bench
from trainmark.spec.errors import UserError
from trainmark.worker.torch.workload import start

BATCH, STEPS, LENGTH, VOCABULARY, PAD = 4, 2, 12, 48, 1
# Each architecture takes those of these that its config has.
TINY: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "attention_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "hidden_dim", "d_ff", "d_inner", "dff"], 48),
    **dict.fromkeys(["decoder_ffn_dim", "encoder_ffn_dim", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 2),
    **dict.fromkeys(["decoder_layers", "encoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(
        ["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 2
    ),
    **dict.fromkeys(["decoder_attention_heads", "encoder_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_local_experts", "num_experts"], 4),
    "head_dim": 16,
    "d_head": 16,
    "d_kv": 16,
    "rotary_dim": 8,
    "patch_size": 8,
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
CAUSAL = """gpt2 llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite cohere
opt bloom falcon gpt_neox gptj gpt_bigcode stablelm starcoder2 mpt xglm biogpt ctrl openai-gpt
mamba rwkv mixtral qwen2_moe qwen3_moe olmoe granitemoe bart mbart marian pegasus blenderbot trocr
bert roberta electra roformer xlm xlnet"""
MASKED = """bert roberta distilbert albert electra deberta-v2 mpnet modernbert xlm-roberta
convbert roformer ernie megatron-bert"""
CLASSIFYING = (
    "bert distilbert roberta deberta-v2 modernbert gpt2 llama qwen2 opt bloom mixtral bart"
)
SEEING = {
    **{kind: {} for kind in ("vit", "deit", "beit", "dinov2")},
    "resnet": {"hidden_sizes": [16, 32], "depths": [1, 1], "embedding_size": 8},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25},
}
SPECIAL = {
    "mixtral": {"output_router_logits": True},
    "olmoe": {"output_router_logits": True},
    "opt": {"layerdrop": 0.0},
}
TIMM = """test_resnet test_vit test_efficientnet test_convnext test_byobnet test_nfnet
test_mambaout resnet10t mobilenetv3_small_050 regnetx_002 ghostnet_050 convnext_atto
deit_tiny_distilled_patch16_224 xcit_nano_12_p16_224 poolformer_s12 repvgg_a0 inception_v3"""
TORCHVISION = """resnet18 googlenet inception_v3 squeezenet1_1 mobilenet_v3_small
shufflenet_v2_x0_5 mnasnet0_5 efficientnet_b0 regnet_y_400mf swin_v2_t"""
# Their weights are random ones that are saved first, so that nothing is downloaded.
PRETRAINED = {
    "transformers": "vit deit convnext mobilenet_v2",
    "timm": "test_resnet test_vit mobilenetv3_small_050",
    "torchvision": "squeezenet1_1 googlenet resnet18",
}
QUICK = {
    *(
        "pretrained transformers vit",
        "pretrained timm test_vit",
        "pretrained torchvision squeezenet1_1",
    ),
    *("gpt2 causal-lm", "mixtral causal-lm", "bart causal-lm", "bert causal-lm", "xlnet causal-lm"),
    *("roberta masked-lm", "llama classification", "vit classification"),
    *("timm test_vit", "timm test_efficientnet", "torchvision googlenet"),
}
GENERATED, GENERATED_IF_QUICK = 300, 40


@dataclass(frozen=True)
class Case:
    name: str
    library: str  # or "source"
    model: str
    data: str  # which also names its file
    task: str = "classification"
    args: dict[str, Any] = field(default_factory=dict)
    leaks: bool = False
    pretrained: bool = False


def cases(count: int) -> Iterator[Case]:
    tasks = {"causal-lm": CAUSAL, "masked-lm": MASKED, "classification": CLASSIFYING}
    for task, kinds in tasks.items():
        for kind in kinds.split():
            args = SPECIAL.get(kind, {}) if task == "causal-lm" else {}
            yield Case(f"{kind} {task}", "transformers", kind, task, task, args)
    for kind, args in SEEING.items():
        yield Case(f"{kind} classification", "transformers", kind, "32", args=args)
    for library, names in ("timm", TIMM), ("torchvision", TORCHVISION):
        for name in names.split():
            args = {"aux_logits": True} if name in ("inception_v3", "googlenet") else {}
            args |= {"init_weights": False} if args and library == "torchvision" else {}
            side = "299" if name == "inception_v3" else "64"
            yield Case(f"{library} {name}", library, name, side, args=args)
    for library, names in PRETRAINED.items():
        for name in names.split():
            args = SEEING.get(name, {}) if library == "transformers" else {}
            yield Case(
                f"pretrained {library} {name}", library, name, "32", args=args, pretrained=True
            )
    for mask in generated.MASKS:
        yield Case(
            f"generated, with {mask}", "source", "masked", "classification", args={"mask": mask}
        )
    for number in range(count):
        is_language, choose = number % 4 == 0, random.Random(number).choice
        choices = generated.LANGUAGE_TRAITS if is_language else generated.TRAITS
        traits = {trait: choose(options) for trait, options in choices.items()}
        leaks = number % 20 == 0
        traits |= {"mixer": choose(generated.LEAKS), "loss": "shifted"} if leaks else {}
        name = f"generated {number}: {', '.join(traits.values())}"
        if is_language:
            data = "unpadded" if traits["loss"] in ("from its input", "late input") else "causal-lm"
            yield Case(name, "source", "language", data, "causal-lm", traits, leaks)
        else:
            data = "binary" if traits["form"] in generated.BINARY else "rows"
            yield Case(name, "source", "classifier", data, args=traits)


def arrays_of(data: str) -> dict[str, np.ndarray]:
    """The last batch is the test split."""
    draw, count = np.random.default_rng(0), BATCH * (STEPS + 1)
    y = np.arange(count) % (2 if data == "binary" else 3)
    if data.isdigit():
        return {
            "x": draw.integers(256, size=(count, int(data), int(data), 3), dtype=np.uint8),
            "y": y,
        }
    if data in ("rows", "binary"):
        return {"x": draw.normal(size=(count, 5)).astype(np.float32), "y": y}
    ids, places = draw.integers(4, VOCABULARY, (count, LENGTH)), np.arange(LENGTH)
    lengths = draw.integers(5, LENGTH + 1, (count, 1))
    lengths[::BATCH] = LENGTH
    mask = (places < lengths) | (data == "unpadded")
    ids = np.where(mask, np.where(places == lengths - 1, 2, ids), PAD)
    ids[0, 0] = VOCABULARY - 1
    if data == "masked-lm":
        is_hidden = mask & (places % 3 == 1)
        ids, y = np.where(is_hidden, 3, ids), np.where(is_hidden, ids, -100)
    elif data != "classification":
        y = np.where(mask, ids, -100)
    return {"x": ids, "y": y, "mask": mask.astype(np.int64)}


def dataset_of(data: str, folder: Path) -> dict[str, Any]:
    arrays, path = arrays_of(data), folder / f"{data}.npz"
    names = {"x": "input_ids", "mask": "attention_mask", "y": "y"} if "mask" in arrays else {}
    if not path.exists():
        splits = {"train": slice(-BATCH), "test": slice(-BATCH, None)}
        named = {names.get(key, key): array for key, array in arrays.items()}
        np.savez(
            path, **{f"{k}_{s}": a[rows] for k, a in named.items() for s, rows in splits.items()}
        )  # type: ignore[arg-type]
    entry: dict[str, Any] = {"path": str(path)}
    if names:
        entry["inputs"] = ["input_ids"] if data == "unpadded" else ["input_ids", "attention_mask"]
        entry |= {"target": "y"} if data in ("classification", "masked-lm") else {}
    return entry


def batches_of(data: str) -> list[plain.Batch]:
    tensors = {key: torch.tensor(array) for key, array in arrays_of(data).items()}
    if data.isdigit():
        tensors["x"] = tensors["x"].permute(0, 3, 1, 2) / 255
    starts = range(0, len(tensors["x"]), BATCH)
    return [{key: each[at : at + BATCH] for key, each in tensors.items()} for at in starts]


def shrunk(case: Case) -> Case:
    if case.library != "transformers":
        return case
    from transformers import AutoConfig

    known = AutoConfig.for_model(case.model).to_dict()
    tiny = {name: value for name, value in TINY.items() if name in known}
    return replace(case, args=tiny | case.args)


def reference_of(case: Case) -> tuple[Any, plain.Scoring]:
    classes = 2 if case.data == "binary" else 3
    if case.library == "source":
        kinds = VOCABULARY if case.task == "causal-lm" else classes
        return getattr(generated, case.model)((5,), kinds, **case.args), plain.by_its_author
    if case.library == "transformers":
        is_causal, images = case.task == "causal-lm", case.data.isdigit()
        settings: dict[str, Any] = {"use_cache": False, "num_labels": classes}
        settings |= {"image_size": int(case.data)} if images else {}
        settings |= {"causal" if case.model == "xlm" else "is_decoder": True} if is_causal else {}
        model = plain.of_transformers(case.model, case.task, images, settings | case.args)
        scoring = plain.on_the_next_token if is_causal else plain.by_transformers
        return model, scoring
    if case.library == "timm":
        import timm

        size = {"img_size": 64} if timm.get_pretrained_cfg(case.model).fixed_input_size else {}
        return timm.create_model(
            case.model, num_classes=classes, **size, **case.args
        ), plain.on_images
    import torchvision

    return torchvision.models.get_model(
        case.model, num_classes=classes, **case.args
    ), plain.on_images


def loaded(case: Case, bench: Bench, weights: Path | None = None) -> Any:
    """The workload that a worker would train, from a config as a user would write it."""
    origin = f"{generated.__file__}:{case.model}" if case.library == "source" else case.model
    optimizer = {
        "learning_rate": plain.RATE,
        "momentum": plain.MOMENTUM,
        "weight_decay": plain.DECAY,
    }
    study = bench.configure(
        {
            "dataset": "data",
            "grid": {"network": "net", "device": "cpu", "batch": BATCH},
            "optimizer": {"name": "sgd", **optimizer},
            "steps": STEPS,
        },
        datasets={"data": dataset_of(case.data, bench.folder)},
        networks={"net": {case.library: origin, "task": case.task, "args": case.args}},
    )
    [job] = bench.jobs(study, source=str(study.sources.get("net")))
    if weights:
        network = replace(job.spec.network, pretrained=True, args={})
        job = replace(job, spec=replace(job.spec, network=network), source=str(weights))
    workload = start(job, 1)
    workload.load()
    return workload


def seed() -> None:
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def by_trainmark(workload: Any) -> plain.Outcome:
    losses: list[float] = []
    seed()
    window = np.arange(STEPS * BATCH).reshape(STEPS, BATCH)
    workload.train([window], lambda scores, _: losses.extend(scores[:, 0]), float)
    loss, metric = sum(workload.evaluate([np.arange(BATCH)[None]])) / BATCH
    cost = workload.size()
    flops = cost.forward_flops, cost.training_flops
    return plain.Outcome(losses, workload.model.state_dict(), (loss, metric), flops)


def differences(
    case: Case, ours: plain.Outcome, theirs: plain.Outcome, initial: dict[str, Any]
) -> Iterator[str]:
    def compared(what: str, one: Any, other: Any, share: float) -> Iterator[str]:
        if other is not None and not np.allclose(one, other, rtol=share, atol=1e-6):
            yield f"{what} {np.round(one, 5)} for {np.round(other, 5)}"

    yield from compared("losses", ours.losses, theirs.losses, 2e-4)
    yield from compared("test loss", ours.test[0], theirs.test[0], 1e-3)
    yield from compared("accuracy", ours.test[1], theirs.test[1], 1e-6)
    if case.args.get("body") != "layer drop":  # where one pass does not tell the mean
        yield from compared("FLOPs", ours.flops, theirs.flops, 0.02)
    updates = {name: theirs.weights[name].double() - initial[name].double() for name in initial}
    typical = float(np.median([update.norm() for update in updates.values()]))
    for name, update in updates.items():
        apart = float((ours.weights[name].double() - theirs.weights[name].double()).norm())
        if not apart <= 0.01 * update.norm() + 1e-3 * typical + 1e-7:
            yield f"the update of {name} is off by {apart / (update.norm() + 1e-30):.0%}"
            return


def verdict_on_pretrained(case: Case, bench: Bench) -> tuple[str, str]:
    """By what reaches the first layer, and by the weights. The head is new."""
    (folder := bench.folder / case.name).mkdir()
    model, transform = plain.pretrained(case.library, case.model, case.args, folder)
    workload = loaded(case, bench, folder)
    images = [transform(Image.fromarray(x)) for x in arrays_of(case.data)["x"][-BATCH:]]
    seen: list[Any] = []
    for each in model, workload.model:
        first = next(part for part in each.modules() if isinstance(part, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model.eval()(torch.stack(images))
    list(workload.evaluate([np.arange(BATCH)[None]]))
    theirs, ours = seen
    # The libraries round to bytes as they resize, which makes up to 1% of the spread.
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > 0.02 * theirs.std():
        return "DIFFERS", "its first layer gets other pixels"
    saved, own = model.state_dict(), workload.model.state_dict()
    changed = [name for name in saved if not torch.equal(saved[name], own[name])]
    return ("agrees", "") if len(changed) == 2 else ("DIFFERS", f"{changed} are not the saved ones")


def verdict_on(case: Case, bench: Bench) -> tuple[str, str]:
    case, (*batches, test) = shrunk(case), batches_of(case.data)
    if case.pretrained:
        return verdict_on_pretrained(case, bench)
    model, scoring = reference_of(case)
    leaks = case.leaks or (scoring is plain.on_the_next_token and plain.sees_ahead(model, test))
    try:
        workload = loaded(case, bench)
    except UserError as error:
        return "rightly refused" if leaks and "later tokens" in str(error) else "REFUSED", str(
            error
        )
    if leaks:
        return "DIFFERS", "it sees later tokens, and was trained"
    initial = copy.deepcopy(workload.model.state_dict())
    model.load_state_dict(initial)
    for layer in model.modules():  # as the layout decides which units a dropout draws
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    ours = by_trainmark(workload)
    theirs = plain.trained(model, case.library, scoring, batches, test, seed)
    found = list(differences(case, ours, theirs, initial))
    if "mask" in test:
        tokens = sum(int(batch["mask"].sum()) for batch in batches) / (STEPS * BATCH)
        found += [f"{workload.size().tokens} tokens for {tokens}"] * (
            workload.size().tokens != tokens
        )
    return "DIFFERS" if found else "agrees", "; ".join(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the part that the tests run")
    parser.add_argument("--only", nargs="+", default=[""], help="cases with this in their name")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ["USE_HUB_KERNELS"] = "NO"  # for the plain loops too
    sys.modules["kernels"] = None  # type: ignore[assignment]
    chosen = [
        case
        for case in cases(GENERATED_IF_QUICK if options.quick else GENERATED)
        if not options.quick or case.library == "source" or case.name in QUICK
        if any(text in case.name for text in options.only)
    ]
    verdicts: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen:
            try:
                verdict, detail = verdict_on(case, Bench(Path(folder), 1))
            except Exception as error:
                traceback.print_exc(limit=-4)
                verdict, detail = "FAILED", repr(error)
            verdicts[case.library, verdict] += 1
            print(f"{verdict}: {case.name}. {detail}".strip(), flush=True)
    for (library, verdict), count in sorted(verdicts.items()):
        print(f"{library}: {count} {verdict}")
    return int(any(verdict.isupper() for _, verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
