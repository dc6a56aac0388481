"""Small pretrained models and chat data for gpu_check.py, made without any download."""

import subprocess
import sys
from pathlib import Path

from trainmark.spec.run import RunSpec

_SAVE = """
import sys, transformers as hf
folder, task = sys.argv[1:]
if task == "seq2seq":
    sizes = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=256, **sizes))
else:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes))
model.bfloat16().save_pretrained(folder)
"""


def saved_model(scratch: Path, spec: RunSpec) -> Path:
    if not (folder := scratch / spec.network.task).exists():
        command = [sys.executable, "-c", _SAVE, str(folder), spec.network.task]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def add_chat_arrays(folder: Path, split: str) -> None:
    """Beside random tokens: rows that end early, with two documents if they are packed."""
    import numpy as np

    ids = np.load(folder / f"x_{split}.npy")
    places, half = np.arange(ids.shape[1]), ids.shape[1] // 2
    real = places < np.random.RandomState(0).randint(half + 1, 2 * half + 1, (len(ids), 1))
    positions = np.broadcast_to(places % half, ids.shape)
    is_answer = real & ((positions > 0) | folder.name.endswith("pairs"))
    for name, array in {"y": np.where(is_answer, ids, -100), "x1": real, "x2": positions}.items():
        np.save(folder / f"{name}_{split}.npy", array.astype(np.int32))
