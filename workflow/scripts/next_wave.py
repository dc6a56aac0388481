"""next_wave.py WAVE.json: ask a study's policy what to run next."""

import sys
from pathlib import Path

from trainmark.machine.locks import host_lock
from trainmark.workflow.script import plain_failure

with plain_failure(), host_lock(exclusive=False):
    from trainmark.workflow.waves import plan_next_wave

    plan_next_wave(Path(sys.argv[1]))
