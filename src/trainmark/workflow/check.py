"""`trainmark check`: the shipped `check` study, measured afresh on this folder's profiles."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from snakemake import cli as snakemake

from trainmark.machine.hardware import lack, probe
from trainmark.paths import ASSETS, CONFIG_FILE, StudyFolder
from trainmark.records.manifest import read_manifest
from trainmark.records.read import read_runs
from trainmark.spec.errors import UserError, counted
from trainmark.spec.files import write_atomically
from trainmark.study.arguments import split_config
from trainmark.study.axes import Selector
from trainmark.study.config import Config, StudyConfig
from trainmark.study.grid import known_name
from trainmark.study.load import load_config, parse_overrides
from trainmark.study.yaml_file import read_yaml
from trainmark.workflow.starter import snakemake_command

STUDY = "check"
_FIXED = {"run": [STUDY], "remeasure": True, "rehearse": False}
# In the study folder, since a cluster's nodes read the config files again.
_LAYER = Path(".snakemake/trainmark-check.json")


def run_check(arguments: Sequence[str], devices: list[str], frameworks: list[str]) -> int:
    """Returns the exit status."""
    written, pairs, others = split_config(arguments)
    files, overrides = [Path(file).absolute() for file in written], parse_overrides(pairs)
    given = snakemake.parse_args(snakemake_command(others)[3:])[1]
    if fixed := sorted(_FIXED.keys() & overrides.keys()):
        raise UserError(f"--config: check sets {fixed[0]} itself. Leave it out, or use `run`.")

    workdir = Path(given.directory or ".").absolute()
    workdir.mkdir(parents=True, exist_ok=True)
    with chdir(workdir):
        # A change to the study can be checked only on top of it, which the workflow does.
        config = load_config(files, {key: overrides[key] for key in overrides.keys() - {"studies"}})
        study = _study(config, devices, frameworks)
        write_atomically(_LAYER, json.dumps(_FIXED | {"studies": {STUDY: study}}))
    folder = StudyFolder(workdir / Path(config.results).expanduser() / STUDY)
    earlier = {path.stem.partition("-")[2] for path in folder.runs.glob("*/*.json")}
    try:
        layers = ["--configfile", *map(str, [*files, workdir / _LAYER]), "--config", *pairs]
        snakemake.main(snakemake_command([*others, *layers])[3:])
    except SystemExit as ending:
        if ending.code or given.dryrun:
            raise  # its code may be the message
    return _verdict(list(_outcomes(folder, config, earlier)))


def _study(config: Config, devices: list[str], frameworks: list[str]) -> dict[str, Any]:
    shipped: dict[str, Any] = read_yaml(ASSETS / CONFIG_FILE)["studies"][STUDY]
    if config.studies.get(STUDY) not in (None, StudyConfig.model_validate(shipped)):
        print(f"The config's own {STUDY} study is left aside. It runs with --config run={STUDY}.")
    names = [known_name(name, config.devices, "--device", "device") for name in devices]
    single = [name for name, device in config.devices.items() if not device.each]
    profiles = {name: config.devices[name] for name in names or single}
    if not profiles:
        raise UserError("devices: the config has no profile to check. Add one.")
    # JAX reaches only the TPU of its own machine.
    no_jax = [name for name, device in profiles.items() if device.kind != "tpu" or device.address]
    replicas = (device.shape.total_replicas or 1 for device in profiles.values())
    grid = shipped["grid"] | {
        "device": list(profiles),
        "batch": math.lcm(shipped["grid"]["batch"], *replicas),
        "framework": frameworks or ["tensorflow", "jax"],
    }
    exclude = [{"framework": "jax", "device": no_jax}] if no_jax and not frameworks else []
    # A null restores a key's default, so that nothing of the config's own study is merged in.
    grid = dict.fromkeys(Selector.model_fields) | grid
    return dict.fromkeys(StudyConfig.model_fields) | shipped | {"grid": grid, "exclude": exclude}


def _outcomes(folder: StudyFolder, config: Config, earlier: set[str]) -> Iterator[str | None]:
    """What is wrong with each cell that can run on the hardware here, or None if it is ok."""
    here = probe()
    for entry in read_manifest(folder).cells:
        absent = lack(entry.shape, config.devices[entry.cell.device].address, here)
        if entry.status == "unsupported" or entry.reason == absent:
            continue
        fresh = [record for record in read_runs(folder, entry.key) if record.id not in earlier]
        if not fresh:
            yield f"{entry.cell.name}: not measured. {entry.reason}"
        for record in fresh:
            problem = f"{entry.cell.name}: {record.status}. {record.reason}"
            yield None if record.status == "ok" else problem


def _verdict(outcomes: list[str | None]) -> int:
    problems = list(filter(None, outcomes))
    if not outcomes:
        print("The check failed: no profile can run here.")
    elif problems:
        print("The check failed:", *problems, sep="\n  ")
    else:
        print(f"The check passed: {counted(len(outcomes), 'run')} ok.")
    return int(bool(problems) or not outcomes)
