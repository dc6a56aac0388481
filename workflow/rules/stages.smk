# data, image -> train or train_round -> (next_wave -> more of them ->) report
#
# The record store decides what runs; Snakemake runs it. Snakemake deletes declared outputs, so
# records, checkpoints, data and images are not: their rules leave empty files in QUEUE instead,
# under a {token} that is new to each invocation.
from trainmark.workflow.invocation import (
    BEFORE_TRAINING,
    EVERY_CORE,
    QUEUE,
    Invocation,
    script,
)

invocation = Invocation(workflow)

# The variant is the cell's other axes that are not at their default, and the hash of its settings.
RUN = str(QUEUE / "{token}/alone/{study}/{network}/{device}/{batch}/{variant}/{repeat}")
ROUND = str(QUEUE / "{token}/rounds/{study}/{wave}/{hardware}/{repeat}")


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
