"""How often the audit of scripts catches a planted bug, and how often it blames a harmless change.

Each run is forked from a process that has imported PyTorch, and is watched as any script is.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.script_audit import audit_script
from trainmark.records.first_steps import FirstSteps
from trainmark.watcher.channel import VARIABLE, Report, Settings
from trainmark.worker.external.first_steps import NUDGES, STEPS, first_steps_of

SCRIPT = Path(__file__).parent / "baselines/planted.py"
BUGS = (
    *("text mask", "text attention-scale", "images unnormalized", "loss-scale", "undivided"),
    *("frozen-layer", "left-out", "detached", "label-shift", "smoothing", "double-softmax"),
    *("rate", "betas", "no-decay", "no-schedule", "no-clipping", "no-zero-grad", "eval-mode"),
    *("dropout-rate", "half-batch", "stuck-batch", "two-ranks unsynced"),
)
HARMLESS = (
    *("text attention-kernel", "text checkpointing", "images channels-last", "fused", "foreach"),
    *("workers", "bfloat16", "accumulation", "scaler", "scaler fused", "zeros", "no-logging"),
    *("two-optimizers", "two-ranks", "two-ranks accumulation no-sync", "other-shuffle"),
    *("extra-draws", "other-order", "compile"),
)


def run(bench) -> None:
    for precision in ("float32", "bfloat16"):
        for title, changes in (("bugs", BUGS), ("harmless changes", HARMLESS)):
            found = [
                (f"{kind} {change}", audit)
                for seed in range(bench.rounds)
                for kind in bench.networks or ("text", "images")
                for change, audit in audits(kind, changes, precision, seed)
            ]
            counts = Counter(audit.verdict for _, audit in found)
            print(f"  {precision}, {len(found)} {title}: {dict(counts)}", flush=True)
            for name, audit in found:
                if audit.verdict != ("disagrees" if changes is BUGS else "agrees"):
                    print(f"    {name}: {audit.verdict}. {audit.detail}", flush=True)


def audits(
    kind: str, changes: tuple[str, ...], precision: str = "float32", seed: int = 0
) -> Iterator[tuple[str, Audit]]:
    for change in changes:
        first, *_ = change.split()
        if first == kind or first not in ("text", "images"):
            sides = (_both_runs(f"{kind} {precision} {words}", seed) for words in (change, ""))
            yield change.removeprefix(f"{kind} "), audit_script(*sides, "the baseline")


@cache
def _both_runs(words: str, seed: int) -> list[FirstSteps]:
    plain = _first_steps(words.split(), seed, 0.0)
    return [plain, _first_steps(words.split(), seed, NUDGES[plain.precision])]


def _first_steps(words: list[str], seed: int, nudge: float) -> FirstSteps:
    import torch._dynamo
    import torch.utils.checkpoint  # noqa: F401

    size = 2 if "two-ranks" in words else 1
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(size):
            if not (child := os.fork()):
                settings = Settings(folder, 60, seed=seed, nudge=nudge)
                os.environ[VARIABLE] = json.dumps(asdict(settings))
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
                os.environ.update(RENDEZVOUS=f"file://{folder}/meeting", GLOO_SOCKET_IFNAME="lo")
                _watched(words, rank, Path(folder, f"{rank}.json"))
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
        files = (Path(folder, f"{rank}.json") for rank in range(size))
        return first_steps_of([json.loads(file.read_text()) for file in files])


def _watched(words: list[str], rank: int, result: Path) -> None:
    from trainmark.watcher.start import start
    from trainmark.watcher.stopwatch import stopwatch

    def end_step(*_: object) -> None:
        stopwatch.steps += 1
        if stopwatch.steps == STEPS:
            report = Report(rank)
            for add in stopwatch.additions:
                add(report)
            result.write_text(json.dumps(report.first_steps))
            raise SystemExit

    try:
        sys.modules["torch"].set_num_threads(1)
        start()
        stopwatch.end_step, sys.argv = end_step, [str(SCRIPT), *words]
        runpy.run_path(str(SCRIPT))
    except Exception:
        traceback.print_exc()
    finally:
        for child in sys.modules["multiprocessing"].active_children():
            child.kill()
        os._exit(0)


if __name__ == "__main__":
    print(json.dumps({change: asdict(a) for change, a in audits(sys.argv[1], tuple(sys.argv[2:]))}))
