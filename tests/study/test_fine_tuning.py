"""The keys and axes of fine-tuning, before any run."""

import json

import pytest

from trainmark.spec.errors import UserError
from trainmark.spec.support import unsupported_reason


@pytest.fixture
def study(resolve, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt2"}')

    def of(network=None, grid=None, more=None, **settings):
        tuned = {"transformers": "model", "task": "causal-lm"} | (network or {})
        grid = {"network": "tuned", "device": "cpu", "batch": 8} | (grid or {})
        mine = {"dataset": "random-tokens", "grid": grid, "steps": 2} | settings
        config = {"run": "mine", "networks": {"tuned": tuned}, "studies": {"mine": mine}}
        return resolve(json.dumps(config | (more or {})))

    return of


def test_one_axis_sets_lora_beside_full_fine_tuning(study):
    specs = study({"lora": {"r": 4, "lora_alpha": 16}}, {"lora.r": [0, None, 8]}).specs
    assert [spec.network.lora for spec in specs] == [None, None, {"r": 8, "lora_alpha": 16}]


@pytest.mark.parametrize(
    ("given", "least"),
    [
        ({}, 2),
        ({"network": {"lora": {}}}, 3),
        ({"grid": {"lora.r": 0}}, 3),
        ({"grid": {"precision": "bfloat16"}}, 3),
        ({"optimizer": {"implementation": "loop"}}, 3),
    ],
)
def test_what_is_new_is_not_for_older_readers(study, given, least):
    assert study(**given).specs[0].least_format == least


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"grid": {"network": "mlp", "lora.r": 8}}, "lora.r needs a `transformers` network"),
        ({"network": {"transformers": None, "source": "mlp", "lora": {}}}, "lora needs a"),
        ({"grid": {"lora.r": 0.5}}, "0.5 is no rank"),
    ],
)
def test_a_mistake_is_named(study, given, message):
    with pytest.raises(UserError, match=message):
        study(**given)


@pytest.mark.parametrize("axis", [{"precision": "bfloat16"}, {"optimizer.implementation": "loop"}])
def test_keras_is_not_given_what_only_pytorch_has(study, axis):
    [spec] = study(grid={"network": "mlp"} | axis).specs
    assert "needs a PyTorch module" in unsupported_reason(spec)
