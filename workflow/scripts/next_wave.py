"""next_wave.py WAVE.json: ask a study's policy what to run next."""

import sys
from pathlib import Path

from trainmark.events import Working, emit
from trainmark.machine.locks import host_lock
from trainmark.workflow.script import as_a_job

with as_a_job(), host_lock(exclusive=False):
    from trainmark.workflow.queue import plan_next_wave

    emit(Working("Choosing what to run next"))
    plan_next_wave(Path(sys.argv[1]))
