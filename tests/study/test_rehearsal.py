from dataclasses import replace

import pytest


@pytest.mark.parametrize("name", ["gpu-vs-tpu", "gru-strategy", "lstm-kernels", "xla-scaling"])
def test_a_rehearsal_keeps_every_option_on_a_cpu_with_no_download(resolve, name):
    full, small = resolve(run=name), resolve(run=name, rehearse=True)

    def options(study):
        return {replace(spec.cell, batch=0) for spec in study.specs}

    assert options(small) == options(full)
    assert small.folder.root.name == f"{name}-rehearsal"
    assert small.settings.repeats == 1
    assert all(entry.synthetic for entry in small.datasets.values())
    for spec in small.specs:
        assert spec.rehearsal
        assert spec.shape.kind == "cpu"
        assert spec.steps_per_epoch == 2


def test_several_accelerators_are_stood_in_for_by_two_replicas(resolve):
    study = resolve(run="gpu-vs-tpu", rehearse=True)
    replicas = {spec.cell.device: spec.shape.replicas for spec in study.specs}
    assert replicas == {"gpu": 1, "multigpu": 2, "tpu": 2}
    assert study.settings.labels["tpu"] == "CPU as tpu"
    assert {spec.shape.meant_kind for spec in study.specs if spec.cell.jit} == {"tpu"}


@pytest.mark.slow
def test_a_transformers_model_rehearses_on_short_sequences(resolve):
    study = resolve(run="language-model", rehearse=True)
    assert {spec.data.input_shape for spec in study.specs} == {(8,)}


def test_a_baseline_batch_follows_its_cells(resolve):
    study = resolve("studies: {gpu-vs-tpu: {baseline: {batch: 256}}}", run="gpu-vs-tpu", rehearse=1)
    assert study.baseline == {"device": "gpu", "batch": 8}
    assert {spec.cell.batch for spec in study.specs} == {4, 8, 12, 16}
