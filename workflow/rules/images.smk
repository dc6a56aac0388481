rule image:
    """Build or fetch an image into the cache, unless it is there."""
    output:
        touch(QUEUE / "{token}/images/{name}.ready"),
    log:
        QUEUE / "{token}/images/{name}.log",
    priority: BEFORE_TRAINING
    localrule: True
    params:
        order=str(QUEUE / "{token}/images/{name}.json"),
    shell:
        script("image.py", "{params.order:q} 2>&1 | tee {log:q}")
