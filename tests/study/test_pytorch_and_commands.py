"""The networks, axes and keys for PyTorch and for users' scripts, before any run."""

import json
from pathlib import Path

import pytest

from trainmark.analysis.summary import peak_tflops
from trainmark.job import Job
from trainmark.launch.images.plan import stack_of
from trainmark.machine.environments import LOCKS
from trainmark.spec.errors import UserError
from trainmark.spec.support import unsupported_reason

MODULE = "import torch\ndef build(shape, classes, **args): ...\ndef mine(y, outputs): ...\n"


@pytest.fixture
def specs(resolve):
    def of(network, grid=None, source=MODULE, **settings):
        Path("model.py").write_text(source)
        grid = {"network": "own", "device": "cpu", "batch": 8} | (grid or {})
        study = {"dataset": "fashion-mnist-sample", "grid": grid, "steps": 2} | settings
        config = {"run": "mine", "networks": {"own": network}, "studies": {"mine": study}}
        return resolve(json.dumps(config)).specs

    return of


@pytest.mark.parametrize(
    ("network", "source", "grid", "stack"),
    [
        ({"source": "model.py"}, MODULE, {}, "pytorch"),
        ({"source": "model.py", "loss": "mine", "metric": "mae"}, MODULE, {}, "pytorch"),
        ({"source": "model.py", "loss": "log_cosh"}, MODULE, {}, "torch"),
        ({"source": "model.py"}, MODULE, {"loop": "fit"}, "torch"),
        ({"source": "model.py"}, f"import keras\n{MODULE}", {"framework": "torch"}, "torch"),
        ({"source": "model.py"}, f"import keras\n{MODULE}", {}, "tensorflow"),
        ({"source": "mlp"}, "", {"framework": "torch"}, "pytorch"),
        ({"source": "gru"}, "", {"framework": "torch"}, "torch"),
        ({"timm": "resnet18"}, "", {}, "pytorch"),
        ({"command": "python model.py"}, "import jax", {}, "jax"),
    ],
)
def test_a_network_gets_the_framework_and_image_that_it_needs(specs, network, source, grid, stack):
    [spec] = specs(network, grid, source)
    assert (stack_of(spec), unsupported_reason(spec)) == (stack, None)


def test_the_pytorch_image_holds_no_keras():
    names = {line.split("==")[0] for line in (LOCKS / "pytorch.txt").read_text().splitlines()}
    assert names & {"keras", "torch", "timm", "transformers"} == {"torch", "timm", "transformers"}


@pytest.mark.parametrize(
    "axis",
    [
        {"accumulate": 2},
        {"checkpointing": True},
        {"strategy": "fsdp"},
        {"compile_mode": "max-autotune"},
    ],
)
def test_what_keras_cannot_honour_is_unsupported_and_has_the_newer_format(specs, axis):
    keras, native = specs({"source": "mlp"}, {"framework": ["tensorflow", "torch"], **axis})
    assert "Keras" in unsupported_reason(keras)
    assert (unsupported_reason(native), native.least_format) == (None, 2)


def test_a_library_s_network_is_not_moved_from_a_framework_that_was_asked_for(specs):
    [spec] = specs({"timm": "resnet18"}, {"framework": "jax"})
    assert unsupported_reason(spec) == "A network from timm does not train through Keras."


def test_only_a_compiled_cell_has_a_mode(specs):
    grid = {"jit": [False, True], "compile_mode": ["default", "reduce-overhead"]}
    names = [spec.cell.name for spec in specs({"source": "model.py"}, grid)]
    assert [name.removeprefix("own-cpu-b8-torch") for name in names] == [
        "",
        "-jit",
        "-jit-reduce-overhead",
    ]


def test_dotted_axes_reach_the_network_the_optimizer_and_the_environment(specs, tmp_path):
    grid = {
        "args": {"Sizes": [[4, 4], 1, True]},
        "Optimizer.Learning-Rate": ["1e-3"],
        "env.OMP_PLACES": ["{0},{1}/../x", None],
    }
    found = specs({"source": "model.py", "args": {"depth": 2}}, grid)
    assert len({spec.cell.name for spec in found}) == 6
    assert all("/" not in spec.key and spec.least_format == 2 for spec in found)
    assert {repr(spec.network.args["Sizes"]) for spec in found} == {"[4, 4]", "1", "True"}
    assert {spec.training.optimizer.learning_rate for spec in found} == {0.001}
    assert {spec.cell.environment.get("OMP_PLACES") for spec in found} == {"{0},{1}/../x", None}
    for spec in found:
        (tmp_path / "job.json").write_text(Job(spec, "", "").to_json())
        assert Job.read(tmp_path / "job.json").spec == spec


def test_a_dotted_axis_can_be_excluded_and_be_the_baseline(specs):
    settings = {"exclude": {"args.width": 2}, "baseline": {"args.width": 1}}
    found = specs({"source": "model.py"}, {"args.width": [1, 2, 3]}, **settings)
    assert [spec.cell.value("args.width") for spec in found] == [1, 3]


@pytest.mark.parametrize(
    ("network", "grid", "settings", "message"),
    [
        ({"timm": "a", "source": "mlp"}, {}, {}, "has both source and timm"),
        ({"source": "mlp"}, {"optimizer.rate": 1}, {}, "unknown key 'rate'"),
        ({"source": "mlp"}, {"optimizer.clip_norm": -1}, {}, "optimizer.clip_norm: -1"),
        ({"source": "mlp"}, {"env.A=B": 1}, {}, "cannot be the name of an environment variable"),
        ({"source": "model.py"}, {"accumulate": 3}, {}, "do not divide into 3 micro-batches"),
        ({"source": "model.py", "task": "causal_lm"}, {}, {}, "needs text or token ids"),
        (
            {"source": "mlp"},
            {},
            {"steps": None, "seconds": 1, "optimizer": {"schedule": "cosine"}},
            "needs the run's length",
        ),
        (
            {"command": "python model.py {bach}"},
            {},
            {},
            "{bach} has no value. Did you mean 'batch'?",
        ),
        ({"command": "python model.py"}, {"batch": [8, 16]}, {}, "it never gets 'batch'"),
        ({"command": "python model.py"}, {"args.workers": 2}, {}, "it never gets 'workers'"),
        ({"command": "python model.py > log"}, {}, {}, "no shell runs it"),
        ({"command": "python mode.py"}, {}, {}, "there is no file mode.py"),
        ({"command": "python model.py"}, {}, {"steps": None, "epochs": 1}, "no epochs"),
    ],
)
def test_what_cannot_be_meant_is_refused(specs, network, grid, settings, message):
    with pytest.raises(UserError) as raised:
        specs(network, grid, **settings)
    assert message in str(raised.value)


def test_an_edit_to_a_script_makes_new_runs(specs):
    keys = {specs({"command": "python -m model"}, source=code)[0].key for code in ("1", "2", "1")}
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("card", "precision", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", "mixed_bfloat16", 312),
        ("NVIDIA H100 80GB HBM3", "tf32", 494.5),
        ("NVIDIA H100 PCIe", "mixed_float16", 756.5),
        ("NVIDIA A10G", "mixed_float16", 70),
        ("NVIDIA L40", "mixed_float16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "float32", None),
        ("Tesla T4", "tf32", None),
    ],
)
def test_only_a_card_that_is_known_exactly_has_a_peak(card, precision, peak):
    assert peak_tflops(card, precision) == peak
