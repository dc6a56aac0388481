# data, image -> train, once for each run of a wave -> next_wave -> ... -> tables, plots -> report
#
# The record store decides what runs; Snakemake runs it. Snakemake deletes declared outputs, so
# records, checkpoints, data and images are not: their rules leave receipts in QUEUE instead, under
# a {token} that is new to each invocation.
from trainmark.workflow.invocation import (
    BEFORE_TRAINING,
    EVERY_CORE,
    QUEUE,
    Invocation,
    logged,
    script,
)

invocation = Invocation(workflow)

# The variant is the cell's other axes that are not at their default, and the hash of its settings.
RUN = str(QUEUE / "{token}/runs/{study}/{network}/{device}/{batch}/{variant}/{repeat}")


report: "../report/workflow.rst"


wildcard_constraints:
    token="[0-9a-f]+",


include: "common.smk"
include: "data.smk"
include: "images.smk"
include: "train.smk"
include: "report.smk"


onstart:
    invocation.begin()


onsuccess:
    invocation.succeed()


onerror:
    invocation.fail()
