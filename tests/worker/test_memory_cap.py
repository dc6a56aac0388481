"""`memory_mb` on a CPU limits the user's training, and not trainmark's look at it afterwards."""

import pytest

pytestmark = pytest.mark.slow

CAP_MB = 1400
HUNGRY = """
import time, torch
from trainmark.worker import memory_cap
{setting}
class Hungry(torch.nn.Linear):
    def forward(self, x):
        if {when}:
            self.held = b"x" * ({cap_mb} * 2**20)
            time.sleep(0.2)
        return super().forward(x.flatten(1))
def build(shape, classes):
    return Hungry(784, classes)
"""
PROFILED = "torch.autograd._profiler_enabled() and not hasattr(self, 'held')"


def capped(workers, when, setting=""):
    code = HUNGRY.format(when=when, setting=setting, cap_mb=CAP_MB)
    return workers.finish(workers.native(code=code, memory_mb=CAP_MB))


def test_a_training_that_passes_the_cap_is_out_of_memory(workers):
    record = capped(workers, "self.training")
    assert record.status == "oom"
    assert "it needs more than memory_mb" in record.reason


def test_a_training_that_fits_is_ok_though_its_examination_passes_the_cap(workers):
    record = capped(workers, PROFILED)
    assert (record.status, record.reason) == ("ok", "")
    assert record.cost.host_memory_mb < CAP_MB
    assert record.evidence
    assert record.fingerprint


def test_an_examination_that_would_fill_the_host_is_stopped_and_the_timings_stay(workers):
    record = capped(workers, PROFILED, "memory_cap.SAFE_HOST_SHARE = 0")
    assert record.status == "oom"
    assert "after the training" in record.reason
    assert sum(record.timing.window_steps) == 4


def test_the_cap_stays_in_an_image_that_cannot_tell_how_full_the_host_is(workers):
    record = capped(workers, PROFILED, "import sys; sys.modules['psutil'] = None")
    assert record.status == "oom"
    assert "after the training" in record.reason
    assert sum(record.timing.window_steps) == 4
