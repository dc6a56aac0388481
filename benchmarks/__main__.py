"""Run benchmarks one after the other: `make bench ARGS="step-time --rounds 5"`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    audit_rates,
    default_study,
    false_alarms,
    fine_tuning,
    fleet,
    growth,
    history,
    memory,
    native_step,
    overhead,
    peers,
    resolution,
    scale,
    script_audit,
    slowdown,
    step_time,
    turn_cost,
    watching,
)
from benchmarks.harness import Bench

BENCHMARKS = {
    "step-time": step_time.run,
    "native-step": native_step.run,
    "tuning-losses": fine_tuning.losses,
    "tuning-labels": fine_tuning.labels,
    "lora-step": fine_tuning.step,
    "sharded-memory": fine_tuning.memory,
    "default-study": default_study.run,
    "busy-study": default_study.beside_a_busy_loop,
    "peers": peers.run,
    "same": resolution.same,
    "planted": resolution.planted,
    "watching": watching.cost,
    "verdict-time": watching.verdict,
    "turn-cost": turn_cost.run,
    "overhead": overhead.run,
    "memory": memory.run,
    "scale": scale.run,
    "growth": growth.run,
    "false-alarms": false_alarms.run,
    "audit-rates": audit_rates.run,
    "script-audit": script_audit.run,
    "slowdown": slowdown.run,
    "fleet": fleet.run,
    "history": history.run,
}

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument(
    "--networks", nargs="+", default=[], help="for the step times and audit-rates; by default all"
)
parser.add_argument(
    "--container", type=Path, help="a config that names a runtime, for overhead to time as well"
)
parser.add_argument(
    "--against", type=Path, help="another checkout to compare with, where that can be done"
)
parser.add_argument(
    "--minutes", type=float, help="for peers, in place of --rounds: start no pass that ends later"
)
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
for name in arguments.names or BENCHMARKS:
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        options = arguments.rounds, arguments.networks, arguments.container, arguments.against
        BENCHMARKS[name](Bench(Path(folder), *options, arguments.minutes))
