"""Leaving a study's recipe as an invocation begins."""

from trainmark.launch.containers.images import LOCKS
from trainmark.launch.queue import Queue
from trainmark.recipe.write import write_locks, write_recipe
from trainmark.study.study import Study


def leave_recipe(study: Study, queue: Queue, first_wave: list[str]) -> None:
    """Only software that is about to measure a run leaves its lock."""
    write_recipe(study, queue.config)
    tickets = [queue.tickets[name] for name in first_wave]
    receipts = {ticket.image_receipt for ticket in tickets if not ticket.python}
    used = (image for image in queue.images.values() if str(image.receipt) in receipts)
    locks = [LOCKS / f"{image.flavour}.txt" for image in used if image.flavour]
    write_locks(study, locks, on_host=None in receipts)
