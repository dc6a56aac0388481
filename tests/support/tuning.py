"""Tiny pretrained models, chat data, and a plain script that fine-tunes the one on the other."""

import json
import random
from pathlib import Path

import numpy as np
from support.modules import WORDS

from trainmark.sections import Dataset
from trainmark.worker.training import sample_order

LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}


def pretrained(folder, kind="llama", **sizes):
    """The folder of a model whose weights are saved in bfloat16, as most are."""
    import torch
    import transformers

    torch.manual_seed(1)
    if kind == "llama":
        tiny = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        tiny |= {"num_attention_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.1}
        config = transformers.LlamaConfig(vocab_size=259, **tiny | sizes)
        model = transformers.LlamaForCausalLM(config)
    else:
        tiny = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(
            vocab_size=259, dropout_rate=0.0, decoder_start_token_id=0, **tiny
        )
        model = transformers.T5ForConditionalGeneration(config)
    model.bfloat16().save_pretrained(folder / kind)
    return str(folder / kind)


def questions(folder, **settings):
    choose = random.Random(0)

    def words():
        return " ".join(choose.choices(WORDS, k=choose.randint(1, 3)))

    lines = (json.dumps({"prompt": f"{words()}?", "completion": words()}) for _ in range(80))
    (path := folder / "questions.jsonl").write_text("\n".join(lines))
    return Dataset(path=str(path), **{"tokenizer": "bytes", "sequence_length": 48} | settings)


def tuning(source, task="causal-lm", lora=None):
    """The settings of a job."""
    definition = {"library": "transformers", "pretrained": True, "task": task, "lora": lora}
    metric = None if task == "classification" else "loss"
    return {"source": source, "definition": definition | {"metric": metric}, "batch": 4}


def plain_losses(job):
    """With peft and transformers alone. Only the samples and their order are trainmark's."""
    import peft
    import torch
    import transformers as hf

    spec = job.spec
    is_causal = spec.network.task == "causal-lm"
    auto = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(job.source, dtype=getattr(torch, spec.cell.precision))
    if spec.network.lora is not None:
        torch.manual_seed(spec.run_seed)
        model = peft.get_peft_model(model, peft.LoraConfig(**spec.network.lora))
    rate = spec.training.optimizer.learning_rate
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0), []
    x, y, *mask = (
        torch.tensor(np.load(file)).long()
        for name in ("x", "y", "x1")
        if (file := Path(job.data_dir, f"{name}_train.npy")).exists()
    )
    for rows in sample_order(spec, 1)[: spec.training.steps]:
        labels = (y if y.ndim == 2 else x)[rows]
        loss = model(x[rows], mask[0][rows] if mask else None, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
