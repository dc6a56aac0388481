"""The keys and axes of fine-tuning, before any run."""

import json
from unittest.mock import Mock

import pytest

from trainmark.spec.errors import UserError
from trainmark.spec.support import unsupported_reason

WEAK = {"batch": None, "replica_batch": [2, 16], "device": ["cpu", "cpu-x2"]}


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


def test_the_batch_follows_from_the_replicas_also_in_a_rehearsal(study):
    def batches(study):
        return [(spec.cell.replica_batch, spec.cell.batch) for spec in study.specs]

    assert batches(study(grid=WEAK)) == [(2, 2), (16, 16), (2, 4), (16, 32)]
    small = study(grid=WEAK, baseline={"replica_batch": 16}, more={"rehearse": True})
    assert batches(small) == [(2, 2), (4, 4), (2, 4), (4, 8)]
    assert small.baseline == {"replica_batch": 4}


def test_each_task_gets_chat_data_in_its_own_form(study, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"prompt": "a", "completion": "bc"}\n' * 20)
    more = {"datasets": {"chat": {"path": "chat.jsonl", "tokenizer": "bytes"}}}
    layouts = {"causal-lm": "answers", "seq2seq": "pairs", "masked-lm": None}
    for task, layout in layouts.items():
        [spec] = study({"task": task}, more=more, dataset="chat").specs
        assert (spec.data.layout, spec.least_format) == (layout, 3 if layout else 2)


@pytest.mark.parametrize(("is_gated", "message"), [(True, "is gated"), (False, "needs 1,000,000")])
def test_a_model_that_cannot_be_had_is_refused_before_any_download(
    study, monkeypatch, is_gated, message
):
    from huggingface_hub.errors import GatedRepoError

    def download(*_, dry_run=False, **__):
        assert dry_run
        if is_gated:
            raise GatedRepoError("401", response=Mock(headers={}))
        return [Mock(file_size=10**15)]

    for name in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", download)
    with pytest.raises(UserError, match=message):
        study({"transformers": "some/model", "pretrained": True})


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
        ({"grid": WEAK}, 3),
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
        ({"grid": {"replica_batch": 2}}, "both batch and replica_batch"),
        ({"grid": WEAK | {"device": "tpu"}}, "'tpu' counts its replicas as it runs"),
        ({"network": {"task": "seq2seq"}}, "seq2seq needs prompts and completions"),
    ],
)
def test_a_mistake_is_named(study, given, message):
    with pytest.raises(UserError, match=message):
        study(**given)


@pytest.mark.parametrize("axis", [{"precision": "bfloat16"}, {"optimizer.implementation": "loop"}])
def test_keras_is_not_given_what_only_pytorch_has(study, axis):
    [spec] = study(grid={"network": "mlp"} | axis).specs
    assert "needs a PyTorch module" in unsupported_reason(spec)
