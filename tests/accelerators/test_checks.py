"""Each check that can make a run invalid, where it must fire and where it must not."""

from dataclasses import replace

import pytest

from trainmark.records.record import Evidence
from trainmark.worker.observe import evidence, nccl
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
    cuda_graphs=True,
    transport="nccl IB",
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
    "_graphed_as_asked": ({"cuda_graphs": False}, "outside CUDA graphs"),
    "_over_infiniband": ({"transport": "nccl Socket"}, "NCCL used TCP"),
}
KERNEL = Event("MatMul", "volta_sgemm", "GPU:0", "stream", 0, 10)


@pytest.fixture(scope="module")
def spec(workers):
    axes = {"precision": "mixed_float16", "rnn_kernel": "cudnn", "strategy": "fsdp"}
    axes["compile_mode"] = "reduce-overhead"
    return workers.job(kind="gpu", replicas=2, accumulate=2, checkpointing=True, **axes).spec


@pytest.fixture
def port(tmp_path, monkeypatch):
    """Gives this node a network card with one port, as Linux lists it."""
    monkeypatch.setattr(nccl, "CARDS", tmp_path)
    for name in ("NCCL_IB_DISABLE", "NCCL_NET"):
        monkeypatch.delenv(name, raising=False)

    def add(layer, state):
        (folder := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
        (folder / "link_layer").write_text(f"{layer}\n")
        (folder / "state").write_text(f"{state}\n")

    return add


@pytest.mark.parametrize("check", evidence._CHECKS, ids=lambda check: check.__name__)
def test_a_check_fires_on_its_fault_alone(spec, check, port):
    port("InfiniBand", "4: ACTIVE")
    fault, words = FAULTS[check.__name__]
    assert check(spec, HONEST) is None
    assert check(spec, Evidence()) is None
    assert words in check(spec, replace(HONEST, **fault))
    assert words in evidence.contradiction(spec, replace(HONEST, **fault))


@pytest.mark.parametrize(
    ("layer", "state", "settings", "found"),
    [
        ("Ethernet", "4: ACTIVE", {}, "none"),
        ("InfiniBand", "1: DOWN", {}, "down"),
        ("InfiniBand", "4: ACTIVE", {"NCCL_IB_DISABLE": "1"}, "declined"),
        ("InfiniBand", "4: ACTIVE", {"NCCL_NET": "Socket"}, "declined"),
    ],
)
def test_tcp_is_valid_where_there_is_no_infiniband_to_use(
    spec, port, monkeypatch, layer, state, settings, found
):
    port(layer, state)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert nccl.infiniband() == found
    assert evidence.contradiction(spec, replace(HONEST, transport="nccl Socket")) is None


@pytest.mark.parametrize(("level", "is_read"), [("WARN", True), ("VERSION", True), ("INFO", False)])
def test_a_sites_quiet_log_level_does_not_hide_the_network(monkeypatch, tmp_path, level, is_read):
    monkeypatch.setattr(nccl.os, "environ", {"NCCL_DEBUG": level})
    nccl.log_into(log := tmp_path / "nccl.log")
    log.write_text("a:1:1 [0] NCCL INFO Using network IB\n")
    assert (nccl.network(nccl.logged()) == "IB") == is_read


def test_streamed_data_may_cross_the_bus(spec):
    streamed = replace(HONEST, feed="streamed", data_copied_by="MemcpyH2D")
    assert evidence.contradiction(spec, streamed) is None


def test_a_dataset_that_crosses_the_bus_is_told_from_other_traffic(spec):
    usual = [Transfer(True, 256, "indices"), Transfer(False, 8, "scores")] * 2
    whole = [Transfer(False, 47_040_000, "GatherV2 (while/GatherV2)")] * 2

    def judged(transfers):
        profile = Profile([KERNEL], ["GPU:0"], [], False, transfers)
        seen = checks.with_traffic(HONEST, profile, steps=2, resident_sizes={47_040_000})
        return seen.to_device_bytes, seen.to_host_bytes, evidence.contradiction(spec, seen)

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
