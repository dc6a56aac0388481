"""image.py ORDER.json: build or fetch one image, or one environment on the host."""

import sys
from pathlib import Path

from trainmark.events import Notice, Working, emit
from trainmark.launch.images.build import build_image
from trainmark.machine.locks import host_lock
from trainmark.workflow.queue import read_image_order
from trainmark.workflow.script import as_a_job

with as_a_job(), host_lock(exclusive=False):
    plan = read_image_order(Path(sys.argv[1]))
    if not plan.description.exists():
        log = plan.folder / f"{plan.name}.log"
        emit(Working("Installing" if plan.runtime == "host" else "Preparing the image"))
        if plan.runtime != "host":
            emit(Notice(f"Making the image {plan.name}, which can take minutes. Log: {log}"))
        plan.folder.mkdir(parents=True, exist_ok=True)
        build_image(plan, log)
    print(f"{plan.name} is ready.")
