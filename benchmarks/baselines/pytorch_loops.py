"""Other ways to train a PyTorch module, in turns: lean|trainer|lightning NETWORK DATA BATCH.

All hold their data in memory as tensors, and use the fused AdamW. None logs or keeps a metric.
"""

import json
import sys
import tempfile

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from turn import Turn

loop, network, folder, batch = *sys.argv[1:4], int(sys.argv[4])
x, y = (torch.from_numpy(np.load(f"{folder}/{part}_train.npy")) for part in "xy")
x, y = x / 255 if x.dtype == torch.uint8 else x.long(), y.long()
if network == "mlp":
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
elif network == "resnet18":
    import timm

    model = timm.create_model(network, num_classes=10).to(memory_format=torch.channels_last)
    x = x.permute(0, 3, 1, 2)
else:
    import transformers

    config = transformers.GPT2Config(use_cache=False, **json.loads(sys.argv[5]))
    model = transformers.GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
turn = Turn()


def loss_of(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if network == "gpt2":
        return model(input_ids=inputs, labels=inputs).loss
    return cross_entropy(model(inputs), labels)


class Samples(torch.utils.data.Dataset):
    """A batch is gathered at once, so that the loops differ and not their loaders."""

    def __len__(self) -> int:
        return len(x)

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        return {"inputs": x[indices], "labels": y[indices]}

    __getitem__ = __getitems__


def lean() -> None:
    while True:
        for indices in torch.randperm(len(x)).view(-1, batch):
            loss_of(x.index_select(0, indices), y.index_select(0, indices)).backward()
            optimizer.step()
            optimizer.zero_grad()
            turn.took(1)


def trainer() -> None:
    import transformers

    class Wrapped(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": loss_of(inputs, labels)}

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            turn.took(1)

    settings = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        max_steps=10**9,
        max_grad_norm=0,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        use_cpu=True,
    )
    parts = {"train_dataset": Samples(), "optimizers": (optimizer, None), "callbacks": [Turns]}
    transformers.Trainer(Wrapped(), settings, data_collator=dict, **parts).train()


def lightning() -> None:
    import lightning

    class Wrapped(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, samples: dict[str, torch.Tensor]) -> torch.Tensor:
            return loss_of(**samples)

        def on_train_batch_end(self, *_: object) -> None:
            turn.took(1)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    loader = torch.utils.data.DataLoader(Samples(), batch, shuffle=True, collate_fn=dict)
    lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=-1).fit(Wrapped(), loader)


{"lean": lean, "trainer": trainer, "lightning": lightning}[loop]()
