"""Forecasts against real steps of a plain loop: their peaks on a CPU, and on a GPU their times too.

python -m benchmarks.forecast_steps [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmark.machine.gpus import find_gpus

PLAIN_STEP = Path(__file__).parent / "baselines" / "plain_step.py"


@dataclass(frozen=True)
class Case:
    library: str
    name: str
    shape: tuple[int, ...]
    batch: int
    args: dict[str, Any] = field(default_factory=dict)
    task: str = "classification"
    precision: str = "float32"
    checkpointing: bool = False
    lora: dict[str, Any] | None = None
    ranks: int = 1


def _sizes(width: int, layers: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"intermediate_size": inner} | more


def _decoder(name: str, length: int, batch: int, args: dict[str, Any], **more: Any) -> Case:
    return Case("transformers", name, (length,), batch, args, "causal-lm", **more)


_LORA = {"r": 16, "target_modules": ["q_proj", "v_proj"]}
_TINY = _sizes(128, 3, 4, 384, num_key_value_heads=2, vocab_size=2000)
_SMALL = _decoder("llama", 128, 8, _TINY)
ON_A_CPU = {
    "llama": _SMALL,
    "llama-checkpointing": replace(_SMALL, checkpointing=True),
    "llama-lora": replace(_SMALL, lora=_LORA, precision="bfloat16"),
    "llama-fsdp": replace(_SMALL, ranks=4),
    "gpt2": _decoder("gpt2", 128, 4, {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 999}),
    "mixtral": _decoder("mixtral", 128, 8, _TINY | {"num_local_experts": 4}),
    "bert": Case("transformers", "bert", (128,), 8, _sizes(128, 2, 4, 512), "masked-lm"),
    "electra": Case("transformers", "electra", (128,), 8, _sizes(128, 2, 4, 512)),
    "resnet18": Case("torchvision", "resnet18", (96, 96, 3), 32),
    "mobilenet": Case("torchvision", "mobilenet_v3_small", (96, 96, 3), 32),
    "vit": Case("timm", "vit_tiny_patch16_224", (224, 224, 3), 4),
    "convnext": Case("timm", "convnext_atto", (96, 96, 3), 32),
}
_1B = _sizes(2048, 16, 32, 8192, num_key_value_heads=8, vocab_size=128256)
_1B |= {"tie_word_embeddings": True, "max_position_embeddings": 16384}
_7B = {"sliding_window": None}
_MIXED, _HALF = {"precision": "mixed_bfloat16"}, {"precision": "bfloat16"}
_MIXTURE = _sizes(1024, 8, 16, 3584, num_key_value_heads=4)
ON_A_GPU = {
    "llama-1b": _decoder("llama", 2048, 4, _1B, **_MIXED),
    "llama-1b-long": _decoder("llama", 16384, 1, _1B, **_HALF),
    "llama-1b-float32": _decoder("llama", 1024, 2, _1B),
    "llama-1b-fsdp": _decoder("llama", 2048, 4, _1B, ranks=8, **_MIXED),
    "mistral-7b": _decoder("mistral", 4096, 4, _7B, checkpointing=True, **_HALF),
    "mistral-7b-lora": _decoder("mistral", 2048, 2, _7B, lora=_LORA, **_HALF),
    "mistral-7b-lora-fsdp": _decoder(
        "mistral", 4096, 4, _7B, lora=_LORA, checkpointing=True, ranks=2, **_HALF
    ),
    "mixtral-small": _decoder("mixtral", 2048, 8, _MIXTURE, **_HALF),
    "gpt2": _decoder("gpt2", 1024, 16, {}, **_MIXED),
    "gpt2-one-sample": _decoder("gpt2", 128, 1, {}, **_MIXED),
    "bert": Case("transformers", "bert", (512,), 64, {}, "masked-lm", **_MIXED),
    "bert-tf32": Case("transformers", "bert", (512,), 32, precision="tf32"),
    "resnet50": Case("torchvision", "resnet50", (224, 224, 3), 256, **_MIXED),
    "resnet18-float32": Case("torchvision", "resnet18", (224, 224, 3), 128),
    "vit": Case("timm", "vit_base_patch16_224", (224, 224, 3), 128, **_MIXED),
    "convnext": Case("timm", "convnext_tiny", (224, 224, 3), 128, **_MIXED),
}


def config_of(cases: dict[str, Case], kind: str) -> dict[str, Any]:
    config: dict[str, Any] = {"run": list(cases)}
    for name, case in cases.items():
        data = {"shape": case.shape, "dtype": "float32" if case.shape[1:] else "int32"}
        grid = {"network": name, "device": name, "replica_batch": case.batch}
        grid |= {"precision": case.precision, "checkpointing": case.checkpointing}
        grid |= {"strategy": "fsdp" if case.ranks > 1 else "auto"}
        network = {case.library: case.name, "args": case.args, "task": case.task, "lora": case.lora}
        sections = {
            "devices": {"kind": kind, "replicas": case.ranks},
            "networks": network,
            "datasets": {"synthetic": data | {"vocabulary": 200}},
            "studies": {"dataset": name, "grid": grid, "optimizer": "adamw", "steps": 10},
        }
        for section, entry in sections.items():
            config.setdefault(section, {})[name] = entry
    return config


def compared(cases: dict[str, Case], kind: str) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """By name, the forecast and what the real step took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.yaml").write_text(json.dumps(config_of(cases, kind)))
        command = [sys.executable, "-m", "trainmark", "forecast", "--json"]
        said = subprocess.check_output([*command, "--configfile", "study.yaml"], cwd=folder)
    texts = [json.dumps(asdict(case)) for case in cases.values()]
    lines = subprocess.check_output([sys.executable, PLAIN_STEP, *texts], text=True).splitlines()
    real = [json.loads(line) for line in lines if line.startswith("{")]
    return dict(zip(cases, zip(json.loads(said)["cells"], real, strict=True), strict=True))


def main() -> None:
    gpus = find_gpus().gpus
    cases = ON_A_GPU if gpus else ON_A_CPU
    cases = {name: cases[name] for name in sys.argv[1:] or cases}
    print(gpus[0].name if gpus else "CPU")
    for name, (forecast, real) in compared(cases, "gpu" if gpus else "cpu").items():
        if not (peak := forecast["peak_allocated_bytes"]) or "error" in real:
            print(f"{name}: {real.get('error') or forecast['reason']}")
            continue
        said = f"{name}: {real['peak'] / 1e6:,.0f} MB, forecast {peak / real['peak'] - 1:+.1%}"
        if (step := real.get("step_ms")) and forecast["step_ms"]:
            is_held = forecast["step_ms_low"] <= step <= forecast["step_ms_high"]
            said += f"; {step:.1f} ms, forecast {forecast['step_ms'] / step - 1:+.0%}"
            said += f", {'in' if is_held else 'out of'} range, limited by {forecast['limited_by']}"
        print(said)


if __name__ == "__main__":
    main()
