"""`trainmark why TRACE`, on small traces in the profiler's layouts."""

import gzip
import json

import pytest
from typer.testing import CliRunner

from trainmark.cli import app
from trainmark.traces import stream
from trainmark.traces.timeline import kind_of, read_timeline

OF_2021 = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "user_annotation": "Operator"}
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def event(category, name, start, length, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": 1e15 + start,
        "dur": length,
        "args": args,
    }


def kernel(name, start, length, **args):
    return event("kernel", name, start, length, device=0, **args)


def written(path, events, rank=None):
    trace = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": "A <b>card</b>"}]}
    trace |= {"traceEvents": events} | ({} if rank is None else {"distributedInfo": {"rank": rank}})
    text = json.dumps(trace, indent=1).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def why(*arguments):
    return CliRunner().invoke(app, ["why", *map(str, arguments)])


def answer(path):
    return json.loads(why(path, "--json").stdout)


OVERLAPPING = [
    kernel("sm90_xmma_gemm_bf16", 0, 30),
    kernel("ncclDevKernel_AllReduce", 20, 50),
    event("gpu_memcpy", "Memcpy HtoD", 65, 15, device=0),
    kernel("vectorized_elementwise_kernel", 90, 10),
]


@pytest.mark.parametrize("name", ["trace.json", "trace.pt.trace.json.gz"])
def test_compute_counts_first_and_then_what_it_does_not_hide(tmp_path, name):
    found = answer(written(tmp_path / name, OVERLAPPING))
    assert found["device"] == {"compute": 0.4, "communication": 0.4, "copies": 0.1, "idle": 0.1}
    assert list(found["kernels"]) == ["communication", "matrix product", "elementwise"]
    assert found["cause"] == "communication"


def test_a_trace_reads_the_same_wherever_its_chunks_end(tmp_path, monkeypatch):
    whole = read_timeline(path := written(tmp_path / "trace.json", OVERLAPPING, rank=12))
    for size in (1, 7, 100):
        monkeypatch.setattr(stream, "_CHUNK", size)
        assert read_timeline(path) == whole


@pytest.mark.parametrize("categories", [{}, OF_2021])
@pytest.mark.parametrize(("waits_in", "cause"), [(LOADER, "input"), ("aten::add", "host")])
def test_an_idle_device_is_blamed_on_what_the_host_did(tmp_path, categories, waits_in, cause):
    events = [kernel("gemm", 100 * step + 60, 40) for step in range(4)]
    events += [event("user_annotation", waits_in, 100 * step, 60) for step in range(4)]
    events = [each | {"cat": categories.get(each["cat"], each["cat"])} for each in events]
    assert answer(written(tmp_path / "trace.json", events))["cause"] == cause


def test_one_long_step_is_a_stall(tmp_path):
    starts = [0, 100, 200, 1000, 1100, 1200]
    events = [kernel("gemm", start, 95) for start in starts[:-1]]
    events += [
        event("user_annotation", f"ProfilerStep#{n}", starts[n], starts[n + 1] - starts[n])
        for n in range(5)
    ]
    assert answer(written(tmp_path / "trace.json", events))["cause"] == "stalls"


def test_work_that_was_launched_before_the_trace_began_is_left_out(tmp_path):
    events = [kernel("gemm", 0, 10, correlation=1), kernel("gemm", 50, 10, correlation=2)]
    events.append(event("cuda_runtime", "hipLaunchKernel", 45, 1, correlation=2))
    assert answer(written(tmp_path / "trace.json", events))["device"]["compute"] == 1


def test_a_folder_of_ranks_names_the_one_that_the_others_wait_for(tmp_path):
    for rank, work in enumerate([40, 90, 40]):
        events = [kernel("gemm", 0, work), kernel("ncclKernel_AllReduce", work, 100 - work)]
        written(tmp_path / f"{2 - rank}.json", events, rank)
    found = answer(tmp_path)
    assert (found["cause"], found["rank"]) == ("straggler", 1)
    assert [each["rank"] for each in found["ranks"]] == [0, 1, 2]


def test_a_trace_without_a_gpu_has_a_cause_and_no_device(tmp_path):
    events = [event("user_annotation", LOADER, 0, 60), event("cpu_op", "aten::mm", 60, 40)]
    found = answer(written(tmp_path / "trace.json", events))
    assert (found["device"], found["cause"]) == (None, "input")


def test_a_name_in_a_trace_stays_text_in_markdown(tmp_path):
    said = why(written(tmp_path / "trace.json", OVERLAPPING), "--markdown").stdout
    assert "card" in said
    assert "<b>" not in said


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Cijk_Alik_Bljk_BBS_BH", "matrix product"),
        ("sm80_xmma_fprop_implicit_gemm_tf32", "convolution"),
        ("pytorch_flash::flash_fwd_kernel", "attention"),
        ("cudnn::bn_fw_tr_1C11_kernel_NCHW", "normalization"),
    ],
)
def test_kernels_are_sorted_into_kinds(name, kind):
    assert kind_of(name) == kind


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("kept", [0.2, 0.7, 0.999])
def test_a_cut_trace_is_refused(tmp_path, name, kept):
    whole = (path := written(tmp_path / name, OVERLAPPING)).read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    done = why(path)
    assert done.exit_code == 2
    assert "is cut off or damaged" in done.stderr


@pytest.mark.parametrize(
    "content",
    [b"", b"\x00\xff\x08", b"a,b\n1,2", b'{"loss": 1}', b"[1, 2]", b'{"traceEvents": []}'],
)
def test_a_foreign_file_is_refused(tmp_path, content):
    (path := tmp_path / "other.json").write_bytes(content)
    done = why(path)
    assert done.exit_code == 2
    assert "is not a trace of PyTorch's profiler" in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.json"], "cannot be read"),
        (["."], "holds no trace"),
        (["python", "train.py"], "in quotes"),
        (["train.py"], '"python train.py"'),
        (["python missing.py"], "there is no file missing.py"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    done = why(*words)
    assert done.exit_code == 2
    assert said in done.stderr
    assert not list(tmp_path.glob("results/*"))
