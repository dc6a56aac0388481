"""The readers, on small made-up traces in the layouts that the profilers write on accelerators."""

import json
import subprocess
import sys

import pytest

from trainmark.records.record import Evidence
from trainmark.worker.observe.evidence import with_attention, with_profile
from trainmark.worker.observe.kineto import read_kineto
from trainmark.worker.observe.profile import Transfer
from trainmark.worker.observe.xplane import Entry, read_xplane

STREAM = "Stream #13(Compute)"
PARSE = """
import json, sys
from pathlib import Path
from tensorflow.tsl.profiler.protobuf import xplane_pb2
from trainmark.worker.observe.xplane import parsed_by_tensorflow
space = xplane_pb2.XSpace()
plane = space.planes.add(name="/device:GPU:0")
plane.event_metadata[1].name = "volta_sgemm"
for number, word in enumerate(["tf_op", "dense/MatMul:MatMul", "size"], 1):
    plane.stat_metadata[number].name = word
line = plane.lines.add(name="Stream #1", timestamp_ns=5000)
event = line.events.add(metadata_id=1, offset_ps=2_000_000, duration_ps=3_000_000)
event.stats.add(metadata_id=1, ref_value=2)
event.stats.add(metadata_id=3, uint64_value=9)
Path(sys.argv[1]).write_bytes(space.SerializeToString())
print(json.dumps(list(parsed_by_tensorflow(Path(sys.argv[1])))))
"""


def test_an_xplane_file_gives_its_events_with_their_named_stats(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", PARSE, tmp_path / "a.xplane.pb"])
    stats = {"tf_op": "dense/MatMul:MatMul", "size": 9}
    assert json.loads(output) == [["/device:GPU:0", "Stream #1", "volta_sgemm", 7, 3, stats]]


@pytest.mark.parametrize("stat", ["tf_op", "annotation"])
def test_a_gpus_kernels_are_tied_to_the_ops_that_launched_them(stat):
    def kernel(gpu, name, launcher, start, duration, line=STREAM):
        suffix = "#id=4#" if stat == "annotation" else ""
        return Entry(f"/device:GPU:{gpu}", line, name, start, duration, {stat: launcher + suffix})

    copy = {"memcpy_details": "kind_src:device size:4096 dest:0", "edge_name": "edge_7_x"}
    profile = read_xplane(
        [
            Entry("/host:CPU", "launcher", "step/Identity:Identity", 0, 500, {}),
            Entry("/host:CPU", "launcher", "MemcpyD2H", 600, 1, copy),
            kernel(0, "volta_fp16_s884gemm", "dense/einsum/Einsum:Einsum", 0, 30),
            kernel(0, "EigenMetaKernel", "dense/einsum/Einsum/Cast:Cast", 30, 20),
            kernel(1, "volta_fp16_s884gemm", "head/MatMul:MatMul", 0, 40),
            kernel(1, "head/MatMul:MatMul", "head/MatMul:MatMul", 0, 40, "TensorFlow Ops"),
            Entry("/device:GPU:2", "Stream #15(MemcpyD2H)", "MemcpyD2H", 0, 10, copy),
        ]
    )
    assert (profile.devices, profile.compiled) == (["GPU:0", "GPU:1"], False)
    assert profile.top_ops() == {"MatMul": 0.4, "Einsum": 0.3, "Cast": 0.2, "MemcpyD2H": 0.1}
    assert "head/MatMul" in {event.node for event in profile.events}
    assert profile.transfers == [Transfer(False, 4096, "edge_7_x")]


def test_a_tpus_ops_are_read_from_their_lines_of_hlo():
    def op(line, start, duration):
        return Entry("/device:TPU:1", "XLA Ops", line, start, duration, {})

    profile = read_xplane(
        [
            Entry("/device:TPU:1", "XLA Modules", "jit_step(123)", 0, 100, {}),
            Entry("/host:CPU", "main", "tpu::System::TransferToDevice", 0, 1, {"size": 512}),
            op("%start.1 = (f32[8]{0:T(128)}, u32[]) copy-start(f32[8]{0} %x)", 0, 0.0011),
            op("%done.1 = f32[8]{0:T(128)} copy-done((f32[8]{0}, u32[]) %start.1)", 0.001, 10),
            op("%conv.2 = bf16[8,8]{1,0} convolution(bf16[8,8]{1,0} %a, bf16[8,8] %b)", 11, 50),
            op("%add_fusion.3 = f32[8]{0} fusion(f32[8]{0} %c), kind=kLoop", 61, 15),
            op("%psum.7 = f32[8]{0} all-reduce(f32[8]{0} %sum), channel_id=1", 76, 25),
        ]
    )
    assert (set(profile.devices), profile.compiled) == ({"TPU:1"}, True)
    assert profile.compute_types == ["bfloat16"]
    shares = {"convolution": 0.5, "all-reduce": 0.25, "add_fusion": 0.15, "copy-done": 0.1}
    assert profile.top_ops() == shares | {"copy-start": 0}
    assert [(copy.to_device, copy.size) for copy in profile.transfers] == [(True, 512)]


@pytest.fixture
def kineto(tmp_path):
    def read(*entries):
        events = [
            {"cat": kind, "name": name, "tid": 7, "ts": 100 * n, "dur": duration, "args": args}
            for n, (kind, name, duration, args) in enumerate(entries)
        ]
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M"}, *events]}))
        return read_kineto(tmp_path / "trace.json")

    return read


def test_pytorchs_kernels_and_copies_are_named_by_the_ops_that_called_them(kineto):
    profile = kineto(
        ("cpu_op", "aten::addmm", 90, {"External id": 1, "Input type": ["c10::BFloat16"]}),
        ("cpu_op", "aten::copy_", 90, {"External id": 2}),
        ("user_annotation", "nccl:all_reduce", 5, {}),
        ("kernel", "ampere_bf16_s16816gemm", 30, {"External id": 1, "device": 3}),
        ("kernel", "ncclKernel_AllReduce_RING_LL", 10, {"device": 3}),
        ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 1, {"External id": 2, "bytes": 64}),
        ("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 1, {"bytes": 128}),
    )
    assert (set(profile.devices), profile.compute_types) == ({"GPU:3"}, ["bfloat16"])
    assert profile.top_ops() == {"aten::addmm": 0.75, "ncclKernel_AllReduce_RING_LL": 0.25}
    assert (profile.compiled, profile.ran("all_reduce")) == (False, "nccl:all_reduce")
    assert profile.transfers == [Transfer(True, 64, "aten::copy_")]


def test_a_rocm_trace_without_operands_still_gives_types_and_sizes(kineto):
    profile = kineto(
        ("cpu_op", "aten::mm", 90, {}),
        ("cpu_op", "Torch-Compiled Region: 0/0", 90, {}),
        ("cuda_runtime", "hipMemcpyWithStream", 5, {"correlation": 9, "size": "2560"}),
        ("kernel", "Cijk_Alik_Bljk_HHS_BH_MT64x16x32", 30, {"device": 2}),
        ("gpu_memcpy", "Memcpy HtoD (Host -> Device)", 1, {"correlation": 9}),
    )
    assert (profile.compute_types, profile.compiled) == (["float16"], True)
    assert [copy.size for copy in profile.transfers] == [2560]


@pytest.fixture
def graphed(kineto, workers):
    """The evidence of a step whose kernels a CUDA graph launched, but for those `outside`."""
    spec = workers.job(kind="gpu", jit=True, compile_mode="reduce-overhead").spec

    def evidence(*replayed, outside=(), none_skipped=True):
        ids = {"External id": 1, "device": 0}
        profile = kineto(
            ("cpu_op", "CompiledFunction", 90, {"External id": 1}),
            ("cpu_op", "aten::mm", 5, {"Input type": ["float"], "Input Dims": [[2, 2], [2, 2]]}),
            ("cuda_runtime", "cudaGraphLaunch", 5, {"correlation": 8}),
            ("cuda_driver", "cuLaunchKernel", 5, {"correlation": 9}),
            *(("kernel", name, 30, ids | {"correlation": 8}) for name in replayed),
            *(("kernel", name, 1, ids | {"correlation": 9}) for name in outside),
        )
        known = Evidence(replicas=1, native=True, cuda_graphs=none_skipped)
        return with_attention(with_profile(known, profile, spec, False), profile, attends=True)

    return evidence


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "bfloat16"),
        ("nvjet_sm90_tss_64x8_64x16_4x1_v_bz_TNT", "bfloat16"),
        ("nvjet_sm100_hsh_128x256_64x6_2x1_2cta_v_bz_TNT", "float16"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align4>", "tf32"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x32_8x5_nn_align1>", "float32"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "bfloat16"),
        ("triton_tem_fused_mm_0", None),
    ],
)
def test_in_a_cuda_graph_the_type_is_read_from_the_kernels(graphed, kernel, dtype):
    seen = graphed(kernel)
    assert (seen.compute_type, list(seen.top_ops)) == (dtype, [kernel[:80]])


@pytest.mark.parametrize(
    ("kernel", "attention"),
    [
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", "cudnn"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80(PyTorchMemEffAttention::", "efficient"),
        ("void pytorch_flash::flash_fwd_kernel<pytorch_flash::Flash_fwd_kernel_traits", "flash"),
        ("a_kernel_of_another_maker", None),
    ],
)
def test_in_a_cuda_graph_fused_attention_is_never_called_eager(graphed, kernel, attention):
    assert graphed(kernel).attention == attention


def test_a_skipped_graph_counts_only_if_its_kernels_ran_on_the_device(graphed):
    compiled, update = "triton_poi_fused_relu_0", "void at::native::multi_tensor_apply_kernel"
    assert graphed(compiled, outside=[update]).cuda_graphs is True
    assert graphed(compiled, outside=[update], none_skipped=False).cuda_graphs is True
    assert graphed(compiled, outside=[compiled], none_skipped=False).cuda_graphs is False
    assert graphed(outside=[compiled]).cuda_graphs is False


@pytest.mark.parametrize(("width", "dtype"), [(4096, "float32"), (8, "bfloat16")])
def test_the_type_is_that_of_most_multiplications_with_the_experts_among_them(kineto, width, dtype):
    dense = {"Input type": ["c10::BFloat16"], "Input Dims": [[32, 64], [64, 64]]}
    experts = {"Input type": ["float"], "Input Dims": [[64, 64], [8, 64, width], [8]]}
    ops = [("cpu_op", "aten::mm", 9, dense)] * 4 + [("cpu_op", "aten::_grouped_mm", 9, experts)]
    assert kineto(*ops).compute_type == dtype


def test_the_products_inside_a_grouped_one_are_not_counted_again(kineto):
    operands = {"Input type": ["float"], "Input Dims": [[8, 4], [4, 2]]}
    ops = [("aten::_grouped_mm", 150), ("aten::mm", 9), ("aten::mm", 9)]  # 100 apart
    assert kineto(*(("cpu_op", *op, operands) for op in ops)).compute_work == [64, 64]
