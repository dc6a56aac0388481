"""report.py STUDY COPY CLOSING: make a study's outputs, a copy of its figures, and its answer."""

import shutil
import sys
from pathlib import Path

from trainmark.events import Working, emit
from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.workflow.script import as_a_job

root, copy, closing = map(Path, sys.argv[1:])
with as_a_job(), host_lock(exclusive=False):
    emit(Working("Drawing the tables and figures"))
    # Under the lock, as importing these is itself heavy enough to disturb a timed run.
    from trainmark.report.outputs import render
    from trainmark.report.terminal import closing_words

    summary = render(folder := StudyFolder(root))
    shutil.copytree(folder.figures, copy, dirs_exist_ok=True)
    closing.parent.mkdir(parents=True, exist_ok=True)
    closing.write_text(closing_words(summary, folder), errors="replace")
