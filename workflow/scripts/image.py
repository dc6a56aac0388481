"""image.py ORDER.json: build or fetch one image."""

import sys
from pathlib import Path

from trainmark.launch.containers.build import build_image
from trainmark.launch.queue import read_image_order
from trainmark.machine.locks import host_lock
from trainmark.workflow.script import plain_failure

with plain_failure(), host_lock(exclusive=False):
    plan = read_image_order(Path(sys.argv[1]))
    if not plan.receipt.exists():
        log = plan.folder / f"{plan.name}.log"
        print(f"Making the image {plan.name}, which can take minutes. Log: {log}", flush=True)
        plan.folder.mkdir(parents=True, exist_ok=True)
        build_image(plan, log)
    print(f"The image {plan.name} is ready.")
