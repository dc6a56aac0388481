# Snakemake wipes a declared log before each attempt, so the launcher keeps a run's log itself.


rule train:
    """Measure one run on this host, alone."""
    input:
        invocation.data_and_images,
    output:
        touch(f"{RUN}.trained"),
    priority: invocation.priority
    threads: EVERY_CORE
    shell:
        invocation.launcher


rule train_round:
    """Measure one repeat of several cells on this host. They take turns."""
    input:
        invocation.data_and_images,
    output:
        touch(f"{ROUND}.trained"),
    priority: invocation.priority
    threads: EVERY_CORE
    params:
        cells=invocation.cells,
    message:
        "{rule}: repeat {wildcards.repeat} of {wildcards.study}, in turns:{params.cells}"
    shell:
        invocation.launcher


use rule train as train_on_slurm with:
    output:
        touch(f"{RUN}.submitted"),
    threads: 1  # the request's cpus_per_task counts instead
    resources:
        **invocation.slurm_resources(),


use rule train_round as train_round_on_slurm with:
    output:
        touch(f"{ROUND}.submitted"),
    threads: 1
    resources:
        **invocation.slurm_resources(),


rule await_job:
    """Wait for the job that an invocation submitted before it died."""
    output:
        touch(f"{RUN}.awaited"),
    localrule: True
    shell:
        script("await_job.py", "{output:q}")


checkpoint next_wave:
    """Once a wave has its records, ask the study's policy for more. A fixed grid needs no more."""
    input:
        invocation.wave_before,
    output:
        QUEUE / "{token}/waves/{study}/{wave}.json",
    log:
        QUEUE / "{token}/waves/{study}/{wave}.log",
    localrule: True
    shell:
        script("next_wave.py", "{output:q} 2>&1 | tee {log:q}")


rule study:
    """Where `--until study` stops. No other invocation has this job."""
    input:
        trained,
    output:
        touch(QUEUE / "{token}/studies/{study}.trained"),
    localrule: True


rule replica_rng:
    """Observe which random generators give two replicas the same draws."""
    input:
        invocation.cpu_image,
    localrule: True
    params:
        arguments=invocation.replica_rng_arguments,
    shell:
        script("replica_rng.py", "{params.arguments:q}")
