"""Each line on standard input asks for a step's trace, and a line of output answers it."""

import json
import os
import re
import resource
import sys
import traceback
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainmark.job import Job
from trainmark.spec.errors import UserError
from trainmark.spec.home import each_text
from trainmark.spec.secrets import revealed
from trainmark.worker.outcomes import Unsupported, verdict_on
from trainmark.worker.process import leave, start_pytorch

# For what fake tensors cannot spare, such as a NumPy array that a user's file makes.
_MOST_BYTES = 4 * 2**30
_MODEL_FILE = re.compile(r"(?!.*/(trainmark/worker|torch)/)[^<].*\.py")


def _answer(job: Job, request: dict[str, Any]) -> dict[str, Any]:
    from trainmark.worker.forecast.faking import Unforecastable
    from trainmark.worker.forecast.tracing import trace_step

    try:
        return {"trace": asdict(trace_step(job, request["kernels"], request["gathers_bfloat16"]))}
    except Unforecastable as error:
        return {"reason": f"{error}{_place_of(error)}"}
    except (UserError, Unsupported) as error:
        return {"reason": str(error)}
    except Exception as error:
        status, reason = verdict_on(error, job)
        if status == "oom":
            return {"reason": f"It needs more than {_MOST_BYTES >> 30} GB besides its tensors."}
        return {"reason": f"It does not run on fake tensors. {reason.rstrip('.')}."}


def _place_of(error: Exception) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame = next((each for each in frames if _MODEL_FILE.fullmatch(each.filename)), None)
    return f" See {Path(frame.filename).name}, line {frame.lineno}." if frame else ""


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever a model prints
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if not 0 <= soft <= _MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, hard))
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        job = Job.from_dict((request := json.loads(line))["job"])
        job = replace(job, spec=each_text(job.spec, revealed))
        if "torch" not in sys.modules:
            start_pytorch(job.spec.cell, job.spec.shape, 1)
        os.chdir(job.workdir or ".")
        print(json.dumps(_answer(job, request)), file=answers, flush=True)
    leave(0)


main()
