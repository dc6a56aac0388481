import pynvml
import pytest

from trainmark.machine.gpus import Driver, Gpu, find_gpus, granted, idlest, is_model, too_old
from trainmark.machine.hardware import Hardware, lack, tpu_chips, usable_cpus
from trainmark.machine.limits import oom_kills
from trainmark.spec.run import Shape

CARDS = [Gpu(f"GPU-{letter * 8}", "NVIDIA A100-SXM4-80GB") for letter in "abc"]


@pytest.fixture(autouse=True)
def nothing_granted(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(name, raising=False)


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        ("2,0", [2, 0]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0, 7, 1", [0]),
        ("GPU-bb", [1]),
        ("GPU-", []),
    ],
)
def test_only_the_gpus_in_cuda_visible_devices_are_used(monkeypatch, visible, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert granted(CARDS) == tuple(CARDS[index] for index in indices)


def test_a_slurm_job_has_only_what_it_was_granted(monkeypatch):
    assert granted(CARDS) == tuple(CARDS)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert (granted(CARDS), usable_cpus()) == ((), 1)


def test_idle_cards_of_one_model_are_chosen():
    busy, idle = Gpu("0", "T4", processes=1), Gpu("3", "T4", processes=0)
    held_unseen = Gpu("2", "T4", processes=0, used_bytes=2**33)
    cards = (busy, Gpu("1", "L4", processes=0), held_unseen, idle)
    assert idlest(cards, 1, None) == (idle,)
    assert idlest(cards, 2, None) == (idle, held_unseen)


@pytest.mark.parametrize(
    ("model", "name", "same"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("a100-80gb", "NVIDIA A100 80GB PCIe", True),
        ("nvidia_h100_80gb_hbm3", "NVIDIA H100 80GB HBM3", True),
        ("v100l", "Tesla V100-SXM2-32GB", True),
        ("rtx2080ti", "NVIDIA GeForce RTX 2080 Ti", True),
        ("volta", "Tesla V100-SXM2-32GB", True),
        ("1g.5gb", "NVIDIA A100-SXM4-40GB", True),
        ("a10", "NVIDIA A100-SXM4-80GB", False),
        ("a100", "NVIDIA H100 80GB HBM3", False),
        ("2080ti", "NVIDIA GeForce GTX 1080 Ti", False),
    ],
)
def test_a_sites_name_for_a_model_is_held_against_the_cards(model, name, same):
    assert is_model(Gpu("0", name), model) == same


def test_too_old_a_driver_or_card_is_named():
    kepler, volta = Gpu("0", "Tesla K80", (3, 7)), Gpu("0", "Tesla V100", (7, 0))
    assert "driver 470.82.01 is too old" in too_old("470.82.01", (volta,), "tensorflow")
    assert "Tesla K80 is too old" in too_old("535.1", (kepler,), "tensorflow")
    assert "Tesla V100 is too old" in too_old("580.1", (volta,), "torch")
    assert too_old("535.1", (volta,), "tensorflow") is None


@pytest.mark.parametrize(
    ("shape", "address", "words"),
    [
        (Shape("gpu", 3), None, None),
        (Shape("gpu", 4), None, "Needs 4 GPUs"),
        (Shape("gpu", gpu_model="h100"), None, "Needs 1 h100 GPU, and found NVIDIA A100"),
        (Shape("cpu", threads=9), None, "Needs 9 CPU cores"),
        (Shape("cpu", nodes=2), None, "Needs 2 nodes"),
        (Shape("tpu", None), None, "No TPU"),
        (Shape("tpu", None), "my-tpu", None),
    ],
)
def test_what_a_profile_lacks_is_named(shape, address, words):
    missing = lack(shape, address, Hardware(8, Driver(tuple(CARDS))))
    assert missing is None if words is None else words in missing


def test_tpus_are_found_from_device_files_and_a_virtual_network_card_is_not_one(tmp_path):
    bus = "sys/bus/pci/devices"
    lay_out(tmp_path, {f"{bus}/a/vendor": "0x1ae0\n", f"{bus}/a/device": "0x0042\n"})
    lay_out(tmp_path, {"dev/accel/accel0": ""})  # a laptop's neural engine
    assert tpu_chips(tmp_path) == 0
    lay_out(tmp_path, {f"{bus}/b/vendor": "0x1ae0\n", f"{bus}/b/device": "0x0063\n"})
    assert tpu_chips(tmp_path) == 1
    assert tpu_chips(lay_out(tmp_path / "v3", {"dev/accel0": "", "dev/accel1": ""})) == 2


def test_gpus_are_read_through_the_real_bindings_when_some_queries_are_refused(monkeypatch):
    """Only the driver's C functions are stood in for."""

    def fill(index, value):
        def function(*arguments):
            getattr(arguments[index], "_obj", arguments[index]).value = value
            return pynvml.NVML_SUCCESS

        return function

    def handle(index, reference):
        reference._obj.contents = pynvml.struct_c_nvmlDevice_t()
        return pynvml.NVML_SUCCESS

    def capability(device, major, minor):
        major._obj.value, minor._obj.value = 7, 5
        return pynvml.NVML_SUCCESS

    driver = {
        "nvmlInitWithFlags": lambda flags: pynvml.NVML_SUCCESS,
        "nvmlDeviceGetCount_v2": fill(0, 1),
        "nvmlDeviceGetHandleByIndex_v2": handle,
        "nvmlDeviceGetUUID": fill(1, b"GPU-1"),
        "nvmlDeviceGetName": fill(1, b"Tesla T4"),
        "nvmlDeviceGetCudaComputeCapability": capability,
        "nvmlSystemGetDriverVersion": fill(0, b"550.54"),
    }

    def refuse(*arguments):
        return pynvml.NVML_ERROR_NOT_SUPPORTED

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: driver.get(name, refuse))
    assert find_gpus() == Driver((Gpu("GPU-1", "Tesla T4", (7, 5)),), "550.54")


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        (
            {
                "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
                "sys/fs/cgroup/slurm/job_7/memory.events": "oom 3\noom_kill 2\noom_group_kill 0\n",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/job_7\n0::/\n",
                "sys/fs/cgroup/memory/job_7/memory.oom_control": "oom_kill_disable 0\noom_kill 1\n",
            },
            1,
        ),
        ({}, None),
    ],
)
def test_kills_are_counted_under_both_cgroup_versions(tmp_path, files, kills):
    assert oom_kills(lay_out(tmp_path, files)) == kills
