"""The waves after a study's first, each planned by a job of the `next_wave` checkpoint."""

import pickle
from dataclasses import replace
from pathlib import Path

import msgspec

from trainmark.launch.plan import Course
from trainmark.launch.queue import Queue
from trainmark.plan.planner import plan_wave
from trainmark.records.manifest import write_manifest
from trainmark.spec.files import write_atomically
from trainmark.workflow.slurm_jobs import note_jobs_in_flight


def wave_file(queue: Path, study: str, wave: int) -> Path:
    return queue / "waves" / study / f"{wave}.json"


def read_wave(path: Path) -> list[str]:
    """The names of its tickets, in the order in which they run."""
    return msgspec.json.decode(path.read_bytes(), type=list[str])


def leave_course(queue: Queue, course: Course, first_wave: list[str]) -> None:
    """The checkpoint's job reads this and not the config, which may have been edited since."""
    path = wave_file(queue.folder, course.study.name, 1)
    write_atomically(path, msgspec.json.encode(first_wave).decode())
    empty = replace(queue, tickets={}, datasets={}, images={})
    path.with_name("course.pickle").write_bytes(pickle.dumps((empty, course)))


def plan_next_wave(path: Path) -> None:
    """Ask the study's policy, and write the tickets of what it wants and their list."""
    queue: Queue
    course: Course
    queue, course = pickle.loads(path.with_name("course.pickle").read_bytes())
    earlier = (path.with_stem(str(wave)) for wave in range(1, int(path.stem)))
    issued = {queue.run_name(name) for wave in earlier for name in read_wave(wave)}
    situation = replace(course.situation(), issued=issued)
    planned = plan_wave(course.study, course.policy, situation)
    if course.study.seeks_batch:  # the tables show each batch as it is found
        write_manifest(course.study.folder, planned.manifest())
    for run in planned.pending():
        queue.add_run(planned.study, run)
    note_jobs_in_flight(queue)
    queue.write()
    write_atomically(path, msgspec.json.encode(list(queue.tickets)).decode())
