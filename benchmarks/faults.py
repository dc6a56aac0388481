"""A seeded campaign of faults against the real workflow: python benchmarks/faults.py [--quick]

After every fault, no finished record may have changed and no worker may be left. Running the same
command again must then complete the study with the losses of one that nothing disturbed.

As root, the results lie on a small tmpfs, which is really filled and remounted read-only.
Otherwise a file size limit and permissions stand in for those two faults.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil

from trainmark.paths import ASSETS, StudyFolder
from trainmark.records.read import current, read_records
from trainmark.records.record import UNFINISHED, Record

SCRIPTS = {"worker": "scripts/worker.py", "launcher": "scripts/launch.py"}
VICTIMS = ("worker", "launcher", "snakemake", "everything")
PATIENCE_S = 600


def require(holds: object, broken: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {broken}")


def wait_for(condition: Callable[[], object], what: str, patience_s: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + patience_s
    while not condition():
        require(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.02)


class Invocation:
    def __init__(self, root: Path, *arguments: str) -> None:
        self.log = root / f"invocation-{len(list(root.glob('invocation-*'))):03}.log"
        snakemake = [sys.executable, "-m", "snakemake", "--cores", "all"]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*snakemake, "-s", ASSETS / "Snakefile", *arguments],
                cwd=root,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def find(self, role: str) -> list[psutil.Process]:
        """Among this invocation's own descendants, oldest first."""
        found = []
        with suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                if any(word.endswith(SCRIPTS[role]) for word in process.cmdline()):
                    found.append(process)
        return found

    def finish(self) -> tuple[int, str]:
        status, output = self.process.wait(PATIENCE_S), self.log.read_text()
        require("Traceback" not in output, f"a traceback in {self.log}")
        return status, output


class Campaign:
    def __init__(self, root: Path, mounted: bool, seed: int, quick: bool) -> None:
        self.root, self.disk, self.mounted = root, root / "disk", mounted
        self.random = random.Random(seed)
        self.study = StudyFolder(self.disk / "results" / "faults")
        self.finished: dict[Path, bytes] = {}
        self.invocations: list[Invocation] = []
        self.resumed: set[str] = set()  # ids of the records that were compared after a resume
        self.reference: list[Record] = []
        study = {
            "dataset": "fashion-mnist-sample",
            "grid": {"network": "mlp", "device": "cpu", "batch": 50},
            "epochs": 60,
            "repeats": 2 if quick else 4,
            "checkpoint_seconds": 0.2,
        }
        config = {"run": "faults", "runtime": "host", "results": "disk/results"}
        (root / "config").mkdir()
        (root / "config/config.yaml").write_text(
            json.dumps(config | {"devices": {"cpu": {"kind": "cpu"}}, "studies": {"faults": study}})
        )

    def start(self, *arguments: str) -> Invocation:
        self.invocations.append(Invocation(self.root, *arguments))
        return self.invocations[-1]

    def measured(self) -> list[Record]:
        on_disk = read_records(self.study)
        require(not on_disk.problems, f"damaged records: {on_disk.problems}")
        records = [record for stored in on_disk.records.values() for record in current(stored)]
        return [record for record in records if record.status not in UNFINISHED]

    def run_undisturbed(self) -> None:
        invocation = self.start("--until", "study")
        require(invocation.finish()[0] == 0, f"the undisturbed study failed: {invocation.log}")
        self.reference = self.measured()

    def run_s(self) -> float:
        """How long the latest whole run took, as the machine's load changes."""
        whole = [record for record in self.measured() if not record.timing.resumed_at_steps]
        last = max([*self.reference, *whole], key=lambda record: record.ended_at or "")
        start, end = (datetime.fromisoformat(at or "") for at in (last.started_at, last.ended_at))
        return (end - start).total_seconds()

    def leave_runs_to_do(self) -> None:
        """If the study is complete, go back to where only its first run was."""
        if len(self.measured()) == len(self.reference):
            if self.finished:
                self.check_losses()
            for path in self.study.runs.glob("*/[1-9]*.json"):
                path.unlink()
            self.finished = {}
            self.check_records()

    def check_records(self) -> None:
        self.measured()
        for path, content in self.finished.items():
            require(path.exists() and path.read_bytes() == content, f"{path} was lost or changed")
        self.finished = {path: path.read_bytes() for path in self.study.runs.glob("*/[!.]*.json")}

    def complete(self, *arguments: str) -> None:
        invocation = self.start(*arguments)
        require(invocation.finish()[0] == 0, f"the study did not complete: {invocation.log}")
        self.check_complete()

    def check_complete(self) -> None:
        self.check_losses()
        require(self.study.report.exists(), "there is no report")

    def check_losses(self) -> None:
        self.check_records()
        records = self.measured()
        require(len(records) == len(self.reference), "a run is missing, or was measured twice")
        for record, reference in zip(records, self.reference, strict=True):
            losses = [(r.status, r.history.loss, r.history.val_loss) for r in (record, reference)]
            require(losses[0] == losses[1], f"record {record.id} has other losses")
        self.resumed |= {record.id for record in records if record.timing.resumed_at_steps}

    def checkpoints(self) -> list[Path]:
        return sorted(self.study.work.glob("*/checkpoint-*.npz"))

    def start_training(self) -> Invocation:
        """An invocation whose worker has just saved a checkpoint."""
        while True:
            self.leave_runs_to_do()
            old, invocation = set(self.checkpoints()), self.start()
            while not invocation.has_ended:
                if set(self.checkpoints()) - old:
                    return invocation
                time.sleep(0.02)
            require(invocation.finish()[0] == 0, f"it failed by itself: {invocation.log}")

    def kill(self, invocation: Invocation, victim: str) -> bool:
        """False if there was no such process at this moment."""
        workers = invocation.find("worker")
        targets = invocation.find(victim) if victim in SCRIPTS else []
        if invocation.has_ended or (victim in SCRIPTS and not targets):
            return False
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if targets:
                targets[0].kill()
            elif victim == "snakemake":
                invocation.process.kill()
            else:
                os.killpg(invocation.process.pid, signal.SIGKILL)
        if not targets:
            invocation.process.wait()
        # A launcher whose Snakemake was killed goes on to finish its run.
        if victim != "snakemake":
            wait_for(lambda: not any(map(_is_alive, workers)), "an orphaned worker to end", 20)
        return True

    def kills(self, count: int) -> None:
        victims = [VICTIMS[index % len(VICTIMS)] for index in range(count)]
        self.random.shuffle(victims)
        invocation = None
        while victims:
            if invocation is None or invocation.has_ended:
                self.leave_runs_to_do()
                invocation = self.start()
            # Moments from planning to rendering, as a killed run is followed by the next.
            time.sleep(self.random.uniform(0, 1.5 * self.run_s()))
            if self.kill(invocation, victims[-1]):
                print(f"  killed {victims.pop()}", flush=True)
                self.check_records()
        if invocation and not invocation.has_ended:
            invocation.finish()

    def deleted_checkpoint(self) -> None:
        self.kill(self.start_training(), "everything")
        for checkpoint in self.checkpoints()[-1:]:
            checkpoint.unlink()

    def full_disk(self) -> None:
        invocation, filler = self.start_training(), self.disk / "filler"
        with filler.open("wb", buffering=0) as stream:
            while not invocation.has_ended:  # again and again, as the workflow frees space
                if self.mounted:
                    with suppress(OSError):
                        while stream.write(bytes(4096)):
                            pass
                else:
                    for process in invocation.find("launcher") + invocation.find("worker"):
                        with suppress(psutil.Error):
                            process.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
                time.sleep(0.02)
        filler.unlink()
        status, output = invocation.finish()
        named = "No space left" in output or "File too large" in output
        require(status and named, f"a full disk is not named in {invocation.log}")

    def read_only_results(self) -> None:
        if not self.mounted and os.geteuid() == 0:
            print("  not tried: root ignores permissions, and cannot mount here")
            return
        commands = (["mount", "-o", "remount,ro"], ["mount", "-o", "remount,rw"])
        lock, unlock = (
            commands if self.mounted else (["chmod", "-R", "a-w"], ["chmod", "-R", "u+w"])
        )
        subprocess.run([*lock, self.disk], check=True)
        try:
            status, output = self.start().finish()
        finally:
            subprocess.run([*unlock, self.disk], check=True)
        require(status and "cannot write" in output, f"no message about the folder:\n{output}")

    def two_invocations(self) -> None:
        self.leave_runs_to_do()
        both = [self.start(), self.start()]
        (first, _), (second, output) = sorted(invocation.finish() for invocation in both)
        require(first == 0, "neither of two invocations completed")
        require(second == 0 or "another invocation" in output, f"no clear refusal:\n{output}")
        self.check_complete()

    def forceall(self) -> None:
        before = self.measured()
        self.complete("--forceall")
        require(all(record in self.measured() for record in before), "--forceall measured again")

    def delete_all_output(self) -> None:
        require(self.start("--delete-all-output").finish()[0] == 0, "--delete-all-output failed")
        require(not self.study.report.exists(), "--delete-all-output left the report")


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def small_disk(folder: Path) -> Iterator[bool]:
    """Whether it could be mounted."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(folder)]
    mounted = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            shutil.copytree(folder, folder.with_name("disk-at-the-end"))
            subprocess.run(["umount", "--lazy", folder], check=True)


def run_campaign(campaign: Campaign, kills: int, quick: bool) -> None:
    campaign.run_undisturbed()
    faults: dict[str, Callable[[], None]] = {
        "read-only results": campaign.read_only_results,
        f"{kills} SIGKILLs": lambda: campaign.kills(kills),
        "a deleted checkpoint": campaign.deleted_checkpoint,
        "a full disk": campaign.full_disk,
        "two invocations at once": campaign.two_invocations,
        "--delete-all-output": campaign.delete_all_output,
        "--forceall": campaign.forceall,
    }
    campaign.leave_runs_to_do()
    for name, fault in faults.items():
        print(name, flush=True)
        fault()
        campaign.check_records()
        if not quick:
            campaign.complete()
    print(
        f"Passed: {len(campaign.invocations)} invocations, {len(campaign.resumed)} resumed runs "
        "with the same losses, and no record lost or changed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="four kills, and one recovery for all")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="trainmark faults "))
    print(f"Working in {root}, which is kept if the campaign fails.", flush=True)
    os.environ["TRAINMARK_LOCK"] = str(root / "host.lock")
    with small_disk(root / "disk") as mounted:
        campaign = Campaign(root, mounted, options.seed, options.quick)
        try:
            run_campaign(campaign, 4 if options.quick else 32, options.quick)
        finally:
            for invocation in campaign.invocations:
                campaign.kill(invocation, "everything")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
