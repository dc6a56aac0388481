"""Fine-tuning with peft and transformers alone: losses|lean|sft TASK.json.

`losses` prints those of the batches that it is given. `lean` and `sft` take turns.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from turn import Turn

task = json.loads(Path(sys.argv[2]).read_text())
is_causal = task["task"] == "causal-lm"
auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
model = auto.from_pretrained(task["model"], dtype=torch.float32, use_cache=False)
torch.manual_seed(0)
if task["lora"]:
    kind = "CAUSAL_LM" if is_causal else "SEQ_2_SEQ_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=kind, **task["lora"]))
trained = [each for each in model.train().parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(trained, task["rate"], weight_decay=0, fused=True)


def encoded(sample: dict) -> tuple[torch.Tensor, torch.Tensor]:
    prompt, completion = sample["prompt"], sample["completion"]
    if not is_causal:
        ids, labels = tokenizer([prompt, completion]).input_ids
        return torch.tensor(ids), torch.tensor(labels)
    asked = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids)
    ids = tokenizer.apply_chat_template(prompt + completion).input_ids
    return torch.tensor(ids), torch.tensor([-100] * asked + ids[asked:])


def collated(samples: list[dict]) -> dict[str, torch.Tensor]:
    ids, labels = zip(*map(encoded, samples), strict=True)
    return {
        "input_ids": pad_sequence(ids, True, tokenizer.pad_token_id),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True),
        "labels": pad_sequence(labels, True, -100),
    }


def steps() -> Iterator[torch.Tensor]:
    batches = [collated(samples) for samples in task["batches"]]
    torch.manual_seed(0)
    for batch in cycle(batches):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def losses() -> None:
    found = [loss.item() for _, loss in zip(task["batches"], steps(), strict=False)]
    Path(sys.argv[2]).with_suffix(".losses").write_text(json.dumps(found))


def lean() -> None:
    turn = Turn()
    for _ in steps():
        turn.took(1)


def sft() -> None:
    """With the same work: float32, and no recomputation, clipping or logging."""
    import datasets
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            turn.took(1)

    settings = trl.SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=len(task["batches"][0]),
        max_steps=10**9,
        max_grad_norm=0,
        bf16=False,
        gradient_checkpointing=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = datasets.Dataset.from_list([each for samples in task["batches"] for each in samples])
    parts = {"processing_class": tokenizer, "optimizers": (optimizer, None), "callbacks": [Turns]}
    trainer, turn = trl.SFTTrainer(model, settings, train_dataset=data, **parts), Turn()
    trainer.train()


{"losses": losses, "lean": lean, "sft": sft}[sys.argv[1]]()
