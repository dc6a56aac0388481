"""data.py ORDER.json: prepare one dataset."""

import sys
from pathlib import Path

from trainmark.data.datasets import prepare
from trainmark.events import Working, emit
from trainmark.machine.locks import host_lock
from trainmark.workflow.queue import read_data_order
from trainmark.workflow.script import as_a_job

with as_a_job(), host_lock(exclusive=False):
    emit(Working("Preparing the data"))
    name, entry, cache = read_data_order(Path(sys.argv[1]))
    print(f"{name} is ready in {prepare(name, entry, cache)}")
