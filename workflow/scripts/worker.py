"""worker.py JOB.json: measure one run. This is what runs in the container."""

from trainmark.worker.main import main

main()
