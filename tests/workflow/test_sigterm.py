from support.workflows import Workdir

from trainmark.paths import ASSETS

# The scheduler holds this lock whenever it chooses jobs or takes in those that have ended.
SIGNALLED_UNDER_THE_LOCK = """
import signal

onstart:
    invocation.begin()
    with workflow.scheduler._lock:
        signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_ends_an_invocation_whose_scheduler_is_busy(tmp_path):
    here, snakefile = Workdir(tmp_path).configure(), tmp_path / "Snakefile"
    snakefile.write_text((ASSETS / "Snakefile").read_text() + SIGNALLED_UNDER_THE_LOCK)
    running = here.start("-s", str(snakefile))
    try:
        running.process.wait(120)
    finally:
        running.process.kill()
    assert "Will exit after finishing" in running.finish(status=1)
    assert here.records() == []
