"""data.py ORDER.json: prepare one dataset."""

import sys
from pathlib import Path

from trainmark.data.datasets import prepare
from trainmark.launch.queue import read_data_order
from trainmark.machine.locks import host_lock
from trainmark.workflow.script import plain_failure

with plain_failure(), host_lock(exclusive=False):
    name, entry, cache = read_data_order(Path(sys.argv[1]))
    print(f"{name} is ready in {prepare(name, entry, cache)}")
