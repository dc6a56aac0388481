"""The command itself, on real models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import forecast_steps, forecasts

pytestmark = pytest.mark.slow
NETWORKS = Path(__file__).with_name("networks.py")
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 1000}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WIDTH = 1_000_000
TOKEN = "hf_" + "aB3dE5" * 6
HABITS = ("selects", "branches", "kernel", "sparse", "skips")


def own(function, **args):
    return {"source": f"{NETWORKS}:{function}", "args": args}


def forecast(folder, config):
    (folder / "study.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "trainmark", "forecast", "--configfile", "study.yaml"]
    environment = os.environ | {"TRAINMARK_LOCK": str(folder / "lock"), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output([*command, "--json"], cwd=folder, env=environment)
    return json.loads(said)["cells"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("forecast")


@pytest.fixture(scope="module")
def cells(folder):
    (saved := folder / "saved").mkdir()
    (saved / "config.json").write_text(json.dumps({"model_type": "llama", **TINY}))
    chats = ({"prompt": "Say it.", "completion": "a" * (500 if n == 7 else 20)} for n in range(200))
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    decoder = {"transformers": str(saved), "task": "causal-lm", "pretrained": True}
    networks = {habit: own("odd", habit=habit) for habit in HABITS}
    networks |= {"experts": own("experts"), "huge": own("wide", width=WIDTH)}
    networks |= {"greedy": own("greedy"), "tied": own("tied") | {"task": "causal-lm"}}
    networks |= {"llama": decoder, "lstm": {"source": "lstm-small"}}
    tokens = {"shape": [128], "dtype": "int32", "vocabulary": 500, "train_samples": 4096}
    small = {"name": "Small", "memory_gb": 1.5, "memory_gb_per_s": 100, "tflops": {"float32": 5}}

    def study(network, dataset="points", device="a100", **axes):
        grid = {"network": network, "device": device, "batch": 8, "framework": "torch"} | axes
        return {"dataset": dataset, "grid": grid, "optimizer": "adamw", "steps": 3600}

    studies = {name: study(name) for name in (*HABITS, "experts", "huge")}
    studies |= {"greedy": study("greedy"), "tied": study("tied", "tokens")}
    networks["broken"] = own("broken", key=TOKEN)
    studies["broken"] = study(["broken", "skips"])
    studies |= {
        "llama": study("llama", "tokens", ["a100", "v100"], precision=["bfloat16", "float32"]),
        "crowded": study("llama", "tokens", "small", batch=[128, "max"]),
        "chat": study("llama", "chat"),
        "long": study("llama", "long"),
        "compiled": study("tied", "tokens", jit=True),
        "images": study("cnn10", "cifar-10"),
        "recurrent": study("lstm-small", "sequences"),
        "keras": study("mlp", framework="tensorflow"),
    }
    config = {
        "run": list(studies),
        "networks": networks,
        "studies": studies,
        "datasets": {
            "points": {"synthetic": {"shape": [16]}},
            "sequences": {"synthetic": {"shape": [10, 128]}},
            "tokens": {"synthetic": tokens},
            "long": {"synthetic": tokens | {"shape": [512]}},
            "chat": {"path": "chat.jsonl", "tokenizer": "bytes", "sequence_length": 512},
        },
        "devices": {
            "a100": {"kind": "gpu", "card": "A100-SXM4-80GB", "price_per_hour": 2},
            "v100": {"kind": "gpu", "card": "V100-SXM2-16GB"},
            "small": {"kind": "gpu", "card": small},
        },
    }
    found = forecast(folder, config)
    return {name: [cell for cell in found if cell["study"] == name] for name in studies}


@pytest.mark.parametrize(
    ("study", "cause"),
    [
        ("selects", "A shape depends on the data"),
        ("branches", "may branch on it. See networks.py, line"),
        ("kernel", "the custom kernel mine::double"),
        ("sparse", "sparse tensors"),
        ("greedy", "more than 4 GB besides its tensors"),
        ("compiled", "torch.compile"),
        ("keras", "Only a PyTorch module"),
    ],
)
def test_what_cannot_be_forecast_is_named_and_gets_no_number(cells, study, cause):
    (cell,) = cells[study]
    assert cause in cell["reason"]
    assert {cell[name] for name in ("fits", "peak_allocated_bytes", "step_ms", "cost")} == {None}


def test_a_recurrent_network_gets_its_memory_and_no_time(cells):
    (cell,) = cells["recurrent"]
    assert (cell["fits"], cell["step_ms"]) == ("yes", None)


def test_a_model_of_terabytes_takes_no_memory(cells):
    (cell,) = cells["huge"]
    parameters = WIDTH * (16 + WIDTH + 10)
    assert cell["parameters"] == parameters
    assert cell["weights_bytes"] == 4 * parameters
    assert cell["gradients_bytes"] == pytest.approx(4 * parameters, rel=1e-4)
    assert cell["optimizer_bytes"] == pytest.approx(8 * parameters)
    assert (cell["fits"], cell["hours"]) == ("no", None)


def test_a_layer_that_is_dropped_by_chance_counts(cells):
    assert cells["skips"][0]["assumptions"] == []


def test_an_error_is_told_without_its_secret_or_the_home_folder(cells, folder):
    assert "does not open" in cells["broken"][0]["reason"]
    stored = b"".join(path.read_bytes() for path in folder.glob("results/broken/forecast/*"))
    assert b"does not open" in stored
    assert TOKEN.encode() not in stored
    assert f"{Path.home()}/weights".encode() not in stored


def test_tied_weights_count_once(cells):
    layer = 4 * (64 * 64 + 64) + 2 * 64 * 128 + 128 + 64 + 4 * 64
    assert cells["tied"][0]["parameters"] == 500 * 64 + 128 * 64 + layer


def test_experts_are_routed_evenly_and_it_says_so(cells):
    (cell,) = cells["experts"]
    assert cell["fits"] == "yes"
    assert "same number of tokens" in cell["assumptions"][0]


def test_it_fetches_no_weights_and_no_data_and_stores_no_record(cells, folder):
    assert cells["images"][0]["fits"] == cells["llama"][0]["fits"] == "yes"
    assert not (folder / ".cache/trainmark/downloads").exists()
    assert [path.name for path in (folder / "results/llama").iterdir()] == ["forecast"]


def test_hours_and_cost_are_those_of_the_length(cells):
    cell = cells["llama"][0]
    assert cell["step_ms_low"] < cell["step_ms"] < cell["step_ms_high"]
    assert cell["hours"] == pytest.approx(cell["step_ms"] / 1000)
    assert cell["cost"] == pytest.approx(2 * cell["hours"])
    assert cell["tokens_per_s"] == pytest.approx(8 * 128 * 1000 / cell["step_ms"])


def test_an_old_card_has_no_bfloat16_and_a_wider_range(cells):
    by_axes = {(cell["device"], cell["precision"]): cell for cell in cells["llama"]}
    assert "has no bfloat16" in by_axes["v100", "bfloat16"]["reason"]
    widths = [by_axes[device, "float32"] for device in ("a100", "v100")]
    tested, untested = (cell["step_ms_high"] / cell["step_ms"] for cell in widths)
    assert untested > tested


def test_a_cell_that_does_not_fit_gets_changes_that_make_it_fit(cells):
    crowded, largest = cells["crowded"]
    assert (crowded["fits"], largest["fits"]) == ("no", "yes")
    (accumulate,) = crowded["remedies"][0]["changes"]
    rows = 128 // int(accumulate.removeprefix("accumulate: "))
    assert largest["batch"] / 2 <= rows <= largest["batch"]
    assert 0.75 < largest["peak_allocated_bytes"] / largest["usable_bytes"] < 0.9


def test_chat_data_is_sized_by_its_widest_batch_and_timed_by_a_usual_one(cells):
    (chat,), (long,) = cells["chat"], cells["long"]
    assert chat["peak_allocated_bytes"] > 0.5 * long["peak_allocated_bytes"]
    assert chat["step_ms"] < 0.9 * long["step_ms"]


def test_peaks_are_those_of_real_steps_on_a_cpu():
    names = ("llama-checkpointing", "llama-lora", "llama-fsdp", "gpt2", "mixtral", "electra")
    cases = {name: forecast_steps.ON_A_CPU[name] for name in names}
    for name, (cell, real) in forecast_steps.compared(cases, "cpu").items():
        assert cell["peak_allocated_bytes"] == pytest.approx(real["peak"], rel=0.05), name


def test_a_published_run_is_met_in_memory_and_in_time(tmp_path):
    row = {"model": "mistralai/Mistral-7B-v0.1", "method": "full", "gpus": 2, "replica_batch": 4}
    (cell,) = forecast(tmp_path, forecasts.fine_tuning(row))
    assert cell["peak_allocated_bytes"] == pytest.approx(36_226_136_576, rel=0.01)
    assert cell["peak_phase"] == "update"
    assert cell["tokens_per_s"] == pytest.approx(2 * 3008.934, rel=0.1)
