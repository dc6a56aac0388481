import time
from pathlib import Path


def first_empty_wave(wildcards):
    """Wave 1 is planned with the DAG, so that a dry run shows it. A checkpoint plans each other."""
    wave, planned = 1, []
    while invocation.wave(wildcards.study, wave):
        wave += 1
        planned = checkpoints.next_wave.get(**wildcards, wave=wave).output
    return planned


def newest_records(wildcards):
    """Without them, Snakemake takes a table that it did not write itself for up to date."""
    changed = {path: path.stat().st_mtime for path in Path(wildcards.folder).glob("runs/*/")}
    # Snakemake refuses an input from the future, as a machine with a fast clock leaves them.
    return sorted((path for path in changed if changed[path] <= time.time()), key=changed.get)[-1:]
