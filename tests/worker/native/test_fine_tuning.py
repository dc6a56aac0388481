"""LoRA, bfloat16 weights and the optimizer's implementations, against a plain script."""

import pytest
from support import modules, tuning
from support.tuning import LORA

from trainmark.spec.run import Optimizer

pytestmark = pytest.mark.slow

ADAMW = Optimizer("adamw", 0.01)


@pytest.fixture(scope="module")
def jobs(workers):
    llama, corpus = tuning.pretrained(workers.root), modules.corpus(workers.root)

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
        "unknown key": job({"rank": 4}),
        "unknown layer": job({"target_modules": ["query"]}),
        "own": workers.native(code=modules.NORMALIZED),
        "own bfloat16": workers.native(code=modules.NORMALIZED, precision="bfloat16"),
    }


@pytest.fixture(scope="module")
def records(workers, jobs):
    return workers.finish_all(jobs)


@pytest.mark.parametrize("name", ["full", "lora", "lora checkpointing", "foreach", "loop"])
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
