"""Each check that can make a run invalid, where it must fire and where it must not."""

from dataclasses import replace

import pytest

from trainmark.records.record import Evidence
from trainmark.worker.observe import contradictions
from trainmark.worker.observe import evidence as checks
from trainmark.worker.observe.profile import Event, Profile, Transfer

HONEST = Evidence(
    devices=["GPU:0", "GPU:1"],
    replicas=2,
    compiled=False,
    compute_type="float16",
    rnn_kernel="cudnn",
    feed="device",
    replicas_agree=True,
    replica_masks="different",
    replica_batches=[16, 16],
    data_copied_by="none",
    parameter_shares=[0.5, 0.5],
    micro_batches=2,
    recomputed_blocks=3,
)
FAULTS = {
    "_on_the_right_device": ({"devices": ["CPU:0"]}, "heavy ops ran on CPU:0"),
    "_on_every_replica": ({"devices": ["CPU:0", "GPU:0"]}, "heavy ops ran on 1"),
    "_compiled_as_asked": ({"compiled": True}, "jit was off"),
    "_in_the_right_precision": ({"compute_type": "float32"}, "ran in float32"),
    "_with_the_right_kernel": ({"rnn_kernel": "generic"}, "the generic one ran"),
    "_replicas_agree": ({"replicas_agree": False}, "different weights"),
    "_masks_differ": ({"replica_masks": "same"}, "same dropout masks"),
    "_batch_is_shared": ({"replica_batches": [32, 32]}, "they got 32, 32"),
    "_data_stays_put": ({"data_copied_by": "GatherV2 (batch)"}, "for GatherV2 (batch)"),
    "_sharded_as_asked": ({"parameter_shares": [1, 1]}, "every rank held all"),
    "_in_micro_batches": ({"micro_batches": 1}, "a step took 1"),
    "_recomputed_as_asked": ({"recomputed_blocks": 0}, "recomputed nothing"),
}
KERNEL = Event("MatMul", "volta_sgemm", "GPU:0", "stream", 0, 10)


@pytest.fixture(scope="module")
def spec(workers):
    axes = {"precision": "mixed_float16", "rnn_kernel": "cudnn", "strategy": "fsdp"}
    return workers.job(kind="gpu", replicas=2, accumulate=2, checkpointing=True, **axes).spec


@pytest.mark.parametrize("check", contradictions._CHECKS, ids=lambda check: check.__name__)
def test_a_check_fires_on_its_fault_alone(spec, check):
    fault, words = FAULTS[check.__name__]
    assert check(spec, HONEST) is None
    assert check(spec, Evidence()) is None
    assert words in check(spec, replace(HONEST, **fault))
    assert words in checks.contradiction(spec, replace(HONEST, **fault))


def test_streamed_data_may_cross_the_bus(spec):
    streamed = replace(HONEST, feed="streamed", data_copied_by="MemcpyH2D")
    assert checks.contradiction(spec, streamed) is None


def test_a_dataset_that_crosses_the_bus_is_told_from_other_traffic(spec):
    usual = [Transfer(True, 256, "indices"), Transfer(False, 8, "scores")] * 2
    whole = [Transfer(False, 47_040_000, "GatherV2 (while/GatherV2)")] * 2

    def judged(transfers):
        profile = Profile([KERNEL], ["GPU:0"], [], False, transfers)
        seen = checks.with_traffic(HONEST, profile, steps=2, resident_sizes={47_040_000})
        return seen.to_device_bytes, seen.to_host_bytes, checks.contradiction(spec, seen)

    assert judged(usual) == (256, 8, None)
    assert judged(usual + whole)[1] == 47_040_008
    assert "GatherV2 (while/GatherV2)" in judged(usual + whole)[2]


def test_a_profiler_that_cannot_watch_the_gpu_proves_nothing(spec):
    blind = Profile([replace(KERNEL, place="host")], [], ["float32"], False)
    seen = checks.with_profile(Evidence(replicas=2), blind, spec, recurrent=True)
    assert seen == Evidence(replicas=2)


@pytest.mark.parametrize(
    ("kernel", "nodes", "log", "transport"),
    [
        ("ncclDevKernel_AllReduce_Sum_f32", 1, "", "nccl"),
        ("ncclDevKernel_AllReduce_Sum_f32", 2, "a:1:1 [0] NCCL INFO Using network IB\n", "nccl IB"),
        ("AddV2_GPU_DT_FLOAT", 2, "", "grpc"),
        ("AddV2_GPU_DT_FLOAT", 1, "", "local"),
    ],
)
def test_the_transport_of_the_all_reduce_is_named(
    spec, monkeypatch, tmp_path, kernel, nodes, log, transport
):
    (tmp_path / "nccl.log").write_text(log)
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl.log"))
    events = [KERNEL, replace(KERNEL, op="CollectiveReduceV2", name=kernel, start_us=10)]
    spec = replace(spec, shape=replace(spec.shape, nodes=nodes))
    seen = checks.with_profile(HONEST, Profile(events, [], [], False), spec, recurrent=False)
    assert (seen.collective, seen.transport) == ("CollectiveReduceV2", transport)
