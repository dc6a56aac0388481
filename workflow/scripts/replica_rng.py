"""replica_rng.py FOLDER [IMAGE.json]: observe the generators, and write their table."""

import sys
from pathlib import Path

from trainmark.launch.process import supervise
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.task import Image, Task
from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.report.replica_rng import write_table
from trainmark.spec.errors import UserError
from trainmark.workflow.script import as_a_job

folder = StudyFolder(Path(sys.argv[1]).absolute())
observed, log = folder.root / "observed.json", folder.logs / "observe.log"

with as_a_job(), host_lock(exclusive=False):
    image = Image.read(Path(sys.argv[2])) if sys.argv[2:] else None
    folder.logs.mkdir(parents=True, exist_ok=True)
    task = Task("trainmark.worker.keras.replica_rng", (str(observed),), writable=(folder.root,))
    with log.open("w") as output:
        ending = supervise(runtime_named(image.runtime if image else "host"), task, image, output)
    if ending.exit_status:
        raise UserError(f"The generators could not be observed. Log: {log}")
    write_table(observed, folder)
    print(f"The table is in {folder.tables}")
