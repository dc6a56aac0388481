rule data:
    """Prepare a dataset in the cache, on the submitting host: compute nodes may be offline."""
    output:
        touch(QUEUE / "{token}/data/{digest}.ready"),
    log:
        QUEUE / "{token}/data/{digest}.log",
    priority: BEFORE_TRAINING
    localrule: True
    params:
        order=str(QUEUE / "{token}/data/{digest}.json"),
    shell:
        script("data.py", "{params.order:q} 2>&1 | tee {log:q}")
