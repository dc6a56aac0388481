import time
from pathlib import Path


def all_waves(study):
    """Wave 1 is planned with the DAG, so that a dry run shows it. A checkpoint plans each other."""
    wave, needed = 1, invocation.outputs_of_wave(study, 1)
    while invocation.may_go_on(study, wave):
        wave += 1
        needed = checkpoints.next_wave.get(token=invocation.token, study=study, wave=wave).output
    return needed


def all_trained(wildcards):
    return invocation.study_output(wildcards) or all_waves(Path(wildcards.folder).name)


def newest_records(wildcards):
    """Without them, Snakemake takes a table that it did not write itself for up to date."""
    changed = {path: path.stat().st_mtime for path in Path(wildcards.folder).glob("runs/*/")}
    # Snakemake refuses an input from the future, as a machine with a fast clock leaves them.
    return sorted((path for path in changed if changed[path] <= time.time()), key=changed.get)[-1:]


def trained(wildcards):
    return all_waves(wildcards.study)
