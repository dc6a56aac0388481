# Snakemake wipes a declared log before each attempt, so the launcher keeps a run's log itself.


rule train:
    """Measure one run on this host, alone."""
    input:
        invocation.data_and_image,
    output:
        touch(f"{RUN}.trained"),
    priority: invocation.priority
    threads: EVERY_CORE
    params:
        ticket=f"{RUN}.json",
    shell:
        script("launch.py", "{params.ticket:q} {threads}")


use rule train as train_on_slurm with:
    output:
        touch(f"{RUN}.submitted"),
    threads: 1  # the request's cpus_per_task counts instead
    resources:
        **invocation.slurm_resources(),


rule await_job:
    """Wait for the job that an invocation submitted before it died."""
    output:
        touch(f"{RUN}.awaited"),
    localrule: True
    params:
        ticket=f"{RUN}.json",
    shell:
        script("await_job.py", "{params.ticket:q}")


checkpoint next_wave:
    """Once a wave has its records, ask the study's policy for more. A fixed grid has one wave."""
    input:
        invocation.pending,
    output:
        QUEUE / "{token}/waves/{study}/{wave}.json",
    log:
        QUEUE / "{token}/waves/{study}/{wave}.log",
    localrule: True
    shell:
        script("next_wave.py", "{output:q} 2>&1 | tee {log:q}")


rule study:
    """The policy asks for nothing more."""
    input:
        first_empty_wave,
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
