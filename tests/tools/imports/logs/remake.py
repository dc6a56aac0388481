"""Train tiny models with the real tools, and keep the logs that they write beside this file.

Run it in a scratch environment with torch, transformers, accelerate, lightning, timm, tensorboard,
mlperf-logging, keras and tensorflow. reported.json holds what each tool itself reported.
"""

import json
import os
import runpy
import shutil
import tempfile
import time
from contextlib import chdir
from importlib.metadata import distribution, version
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch import callbacks, loggers
from mlperf_logging import mllog
from torch.utils.tensorboard import SummaryWriter

HERE = Path(__file__).resolve().parent
torch.manual_seed(0)
X = torch.randn(64, 4)
Y = (X.sum(1) > 0).long()


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def accuracy(logits, labels):
    return float((logits.argmax(1) == labels).sum() / len(labels))


def trainer(name, resume=None, **arguments):
    os.environ["TENSORBOARD_LOGGING_DIR"] = f"{name}/events"
    rows = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    usual = {"learning_rate": 0.05, "use_cpu": True, "report_to": "tensorboard", "save_steps": 12}
    fitter = transformers.Trainer(
        Net(),
        transformers.TrainingArguments(name, per_device_train_batch_size=8, **usual, **arguments),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda p: {"accuracy": accuracy(p.predictions, p.label_ids)},
    )
    trained = fitter.train(resume).metrics
    evaluated = fitter.evaluate()
    fitter.save_state()
    return trained | evaluated


class Lit(lightning.LightningModule):
    def __init__(self, mark):
        super().__init__()
        self.net, self.mark = Net(), mark

    def step(self, stage, batch, **how):
        out = self.net(*batch)
        self.log(f"{stage}{self.mark}loss", out["loss"], **how)
        self.log(f"{stage}{self.mark}acc", accuracy(out["logits"], batch[1]), **how)
        return out["loss"]

    def training_step(self, batch, _):
        return self.step("train", batch, on_step=True, on_epoch=self.mark == "/")

    def validation_step(self, batch, _):
        self.step("val", batch, on_step=self.mark == "/", on_epoch=True)

    def test_step(self, batch):
        self.step("test", batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def lit(name, mark, interval, **arguments):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 8)
    fitter = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        log_every_n_steps=2,
        enable_checkpointing=False,
        logger=[loggers.CSVLogger(name, "", ""), loggers.TensorBoardLogger(name, "events", "")],
        callbacks=[callbacks.LearningRateMonitor(interval)],
        **arguments,
    )
    model = Lit(mark)
    fitter.fit(model, loader, loader)
    reported = {key: float(value) for key, value in fitter.callback_metrics.items()}
    fitter.test(model, loader)
    return reported


def by_hand():
    """One loop for the three writers that have no loop of their own."""
    # Not by import, which would need torchvision.
    summary = runpy.run_path(str(distribution("timm").locate_file("timm/utils/summary.py")))
    Path("timm").mkdir()
    Path("mlperf").mkdir()
    mllog.config(filename="mlperf/result_0.txt", root_dir=str(HERE))
    log, net = mllog.get_mllogger(), Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    log.event("global_batch_size", 64)
    log.start("run_start")
    with SummaryWriter("torch/plain") as plain, SummaryWriter("torch/tensors") as tensors:
        for epoch in range(3):
            log.start("epoch_start", metadata={"epoch_num": epoch + 1})
            optimizer.zero_grad()
            (loss := net(X, Y)["loss"]).backward()
            optimizer.step()
            time.sleep(0.1)
            log.end("epoch_stop", metadata={"epoch_num": epoch + 1})
            out = net(X, Y)
            last = {"Loss/train": loss.item(), "Loss/test": out["loss"].item()}
            last["Accuracy/test"] = right = accuracy(out["logits"], Y)
            log.event("eval_accuracy", right, metadata={"epoch_num": epoch + 1})
            for tag, value in last.items():
                plain.add_scalar(tag, value, epoch)
                tensors.add_scalar(tag, value, epoch, new_style=True)
            plain.add_histogram("weights", net.weight, epoch, max_bins=2)
            held_out = {"loss": last["Loss/test"], "top1": 100 * right, "top5": 100.0}
            summary["update_summary"](
                epoch, {"loss": loss.item()}, held_out, "timm/summary.csv", 0.5, epoch != 1
            )
    log.end("run_stop", metadata={"status": "success"})
    return last


def fit_keras():
    import keras

    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy", metrics=["acc"])
    Path("keras").mkdir()
    board = keras.callbacks.TensorBoard("keras/events", write_graph=False, update_freq=4)
    writers = [board, keras.callbacks.CSVLogger("keras/log.csv")]
    data = X.numpy(), Y.numpy()
    return model.fit(*data, 8, epochs=3, validation_data=data, callbacks=writers).history


with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
    by_steps = {"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 3, "max_steps": 20}
    by_epoch = {"eval_strategy": "epoch", "logging_steps": 2, "eval_on_start": True}
    reported = {
        "trainer-epochs": trainer("trainer-epochs", **by_epoch),
        "trainer-steps": trainer("trainer-steps", **by_steps),
        "trainer-resumed": trainer("trainer-resumed", "trainer-epochs/checkpoint-12", **by_epoch),
        "trainer-defaults": trainer("trainer-defaults", gradient_accumulation_steps=2),
        "lightning-plain": lit("lightning-plain", "_", "epoch", val_check_interval=0.5),
        "lightning-slashes": lit("lightning-slashes", "/", "step"),
        "by-hand": by_hand(),
        "keras": fit_keras(),
    }
    tools = ("keras", "lightning", "mlperf-logging", "tensorboard", "timm", "torch", "transformers")
    reported["versions"] = {tool: version(tool) for tool in tools}
    for old in HERE.glob("*/"):
        shutil.rmtree(old)
    kept = ["*/trainer_state.json", "trainer-epochs/checkpoint-12/trainer_state.json", "*/*.csv"]
    kept += ["*/*.txt", "**/*tfevents*"]
    for path in sorted(path for pattern in kept for path in Path().glob(pattern)):
        # The name of an event file ends with that of the machine.
        name = (
            ".".join([*path.name.split(".")[:4], "host"]) if "tfevents" in path.name else path.name
        )
        (HERE / path.parent).mkdir(parents=True, exist_ok=True)
        while (HERE / path.parent / name).exists():
            name += ".1"
        shutil.copy(path, HERE / path.parent / name)
    (HERE / "reported.json").write_text(json.dumps(reported, indent=1) + "\n")
