"""LoRA, bfloat16 weights, chat data and encoder-decoders, against a plain script."""

import numpy as np
import pytest
from support import modules, tuning
from support.tuning import LORA

from trainmark.spec.run import Optimizer
from trainmark.worker.training import sample_order

pytestmark = pytest.mark.slow

ADAMW = Optimizer("adamw", 0.01)


@pytest.fixture(scope="module")
def jobs(workers):
    llama, corpus = tuning.pretrained(workers.root), modules.corpus(workers.root)
    t5 = tuning.pretrained(workers.root, "t5")
    pairs = tuning.questions(workers.root, target_length=12)
    packed = tuning.questions(workers.root, packing=True)
    recurrent = modules.from_transformers(workers.root, "lfm2", "causal-lm")
    deep = modules.from_transformers(workers.root, "gpt2", "causal-lm", n_layer=5)

    def job(lora=None, source=llama, task="causal-lm", **settings):
        settings = {"dataset": corpus, "steps": 6, "optimizer": ADAMW} | settings
        return workers.native(**tuning.tuning(source, task, lora), samples=(32, 4), **settings)

    return {
        "full": job(),
        "lora": job(LORA),
        "lora checkpointing": job(LORA, checkpointing=True),
        "full bfloat16": job(precision="bfloat16"),
        "lora bfloat16": job(LORA, precision="bfloat16"),
        "foreach": job(optimizer=Optimizer("adamw", 0.01, implementation="foreach")),
        "loop": job(optimizer=Optimizer("adamw", 0.01, implementation="loop")),
        "classifier": job(LORA, task="classification", dataset=modules.reviews(workers.root)),
        "chat": job(LORA, dataset=tuning.questions(workers.root)),
        "seq2seq": job(None, t5, "seq2seq", dataset=pairs),
        "seq2seq lora": job({"r": 4}, t5, "seq2seq", dataset=pairs, accumulate=2),
        "packed": job(dataset=packed, steps=4, optimizer=Optimizer("none", 0.0)),
        "packed recurrent": workers.native(**recurrent, dataset=packed, batch=4),
        "rehearsal": workers.native(**deep, dataset=corpus, batch=4, jit=True, stands_in_for="gpu"),
        "unknown key": job({"rank": 4}),
        "unknown layer": job({"target_modules": ["query"]}),
        "own": workers.native(code=modules.NORMALIZED, batch=32),
        "own bfloat16": workers.native(code=modules.NORMALIZED, batch=32, precision="bfloat16"),
    }


@pytest.fixture(scope="module")
def records(workers, jobs):
    return workers.finish_all(jobs)


@pytest.mark.parametrize(
    "name",
    ["full", "lora", "lora checkpointing", "foreach", "loop", "chat", "seq2seq", "seq2seq lora"],
)
def test_the_losses_are_those_of_a_plain_script(jobs, records, name):
    assert (records[name].status, records[name].warnings) == ("ok", []), records[name].reason
    assert records[name].curve.loss == pytest.approx(tuning.plain_losses(jobs[name]), rel=1e-5)


@pytest.mark.parametrize(("name", "types"), [("full", "bfloat16"), ("lora", "bfloat16+float32")])
def test_bfloat16_weights_train_as_in_a_plain_script(workers, jobs, records, name, types):
    record, job = records[f"{name} bfloat16"], jobs[f"{name} bfloat16"]
    assert (record.status, record.evidence.parameter_type) == ("ok", types), record.reason
    assert record.curve.loss == pytest.approx(tuning.plain_losses(job), rel=5e-3)
    assert workers.audit(record, records[name]).verdict == "agrees"


def test_a_module_of_ones_own_gets_bfloat16_weights_and_inputs(workers, records):
    record = records["own bfloat16"]
    assert (record.status, record.evidence.parameter_type) == ("ok", "bfloat16"), record.reason
    assert workers.audit(record, records["own"]).verdict == "agrees"


def test_the_tables_count_the_adapters_and_a_new_head(workers, records):
    adapters = 2 * 2 * (4 * 32 + 32 * 4)
    assert workers.summary(records["lora"])["trainable_parameters"] == str(adapters)
    assert records["classifier"].cost.trainable_parameters == adapters + 2 * 32
    assert records["full"].cost.trainable_parameters == records["full"].cost.parameters


def test_a_packed_document_has_the_loss_that_it_has_alone(jobs, records):
    import torch
    from transformers import AutoModelForCausalLM

    job = jobs["packed"]
    model = AutoModelForCausalLM.from_pretrained(job.source, dtype=torch.float32)
    rows = sample_order(job.spec, 1)[0]
    ids, labels, positions = (
        torch.tensor(np.load(f"{job.data_dir}/{name}_train.npy")[rows]).long().flatten()
        for name in ("x", "y", "x2")
    )
    starts = (positions == 0).nonzero().flatten()[1:]
    documents = zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True)
    sums = [
        model(x[None], labels=y[None]).loss.item() * (y >= 0).sum().item()
        for x, y in documents
        if y.max() >= 0
    ]
    assert len(sums) > len(rows)
    alone = sum(sums) / (labels >= 0).sum().item()
    assert records["packed"].curve.loss[0] == pytest.approx(alone, rel=1e-5)


def test_a_model_that_sees_across_packed_documents_is_refused(records):
    assert "lets a packed document see the one before it" in records["packed recurrent"].reason


@pytest.mark.parametrize("name", ["chat", "seq2seq", "packed"])
def test_tokens_are_counted_without_padding(jobs, records, name):
    job, rows = jobs[name], sample_order(jobs[name].spec, 1)[: jobs[name].spec.total_steps].ravel()
    ids, labels = (np.load(f"{job.data_dir}/{part}_train.npy")[rows] for part in "xy")
    tokens = (ids != 256).sum() + (name == "seq2seq") * (labels >= 0).sum()
    assert records[name].cost.tokens == pytest.approx(tokens / len(rows))


@pytest.mark.parametrize("name", ["chat", "seq2seq"])
def test_the_flops_are_those_of_batches_as_wide_as_their_longest_sample(jobs, records, name):
    job, flops = jobs[name], []
    ids, labels = (np.load(f"{job.data_dir}/{part}_train.npy") for part in "xy")
    for rows in sample_order(job.spec, 1)[:6]:
        x, y = (ids[rows] != 256).sum(axis=1).max(), (labels[rows] >= 0).sum(axis=1).max()
        if name == "chat":
            layer, head = x * (4 * 32 * 32 + 3 * 32 * 48 + 4 * 32 * 4) + 2 * 32 * x * x, x
        else:
            layer = (x + y) * (6 * 32 * 32 + 2 * 32 * 48) + 2 * 32 * (x * x + y * y + x * y)
            head = y
        flops.append(2 * (2 * layer + head * 32 * 259))
    assert records[name].cost.forward_flops == pytest.approx(np.mean(flops), rel=1e-3)


def test_a_rehearsal_traces_two_layers(records):
    record, layer = records["rehearsal"], 12 * 16 * 16 + 13 * 16
    assert (record.status, record.evidence.compiled) == ("ok", True), record.reason
    assert record.cost.parameters == (258 + 32 + 2) * 16 + 2 * layer


def test_a_mistake_in_lora_is_named(records):
    assert "lora: peft has no 'rank'" in records["unknown key"].reason
    assert "Its linear layers are down_proj, gate_proj, k_proj" in records["unknown layer"].reason


@pytest.mark.parametrize(
    ("way", "ops"),
    [(None, {"_fused_adamw_"}), ("foreach", {"_foreach_addcdiv_"}), ("loop", set())],
)
def test_the_optimizer_runs_the_implementation_that_is_named(way, ops):
    import torch

    from trainmark.worker.torch.step import Trained, _optimizers

    weight = torch.nn.Parameter(torch.ones(3))
    [optimizer] = _optimizers(Optimizer("adamw", implementation=way), Trained({"w": weight}))
    weight.grad = torch.ones(3)
    with torch.profiler.profile() as profile:
        optimizer.step()
    seen = {event.name.removeprefix("aten::") for event in profile.events()}
    assert seen & {"_fused_adamw_", "_foreach_addcdiv_"} == ops
