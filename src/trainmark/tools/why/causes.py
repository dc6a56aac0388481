"""What each cause means, and what helps where no fix can be tried from outside."""

from trainmark.analysis.cause import Diagnosis

_MEANINGS = {
    "input": "{share} of the time is spent waiting for batches.",
    "host": "{share} of the time is spent in Python, or waiting for it, with no kernel at work.",
    "stalls": "A few steps take much longer than the others, which costs {share} of the time.",
    "optimizer": "{share} of the time is spent updating the weights.",
    "communication": "{share} of the time is spent on communication that nothing hides.",
    "straggler": "The other ranks wait for the slowest for {share} of the time.",
    "compute": "Nothing else takes as much as a fifth of the time.",
}
ADVICE = {
    "input": "Give the loader more workers, do the slow work once ahead of training, "
    "or keep the data on a faster disk.",
    "host": "Log and read values back less often, or give each kernel more work "
    "with a larger batch.",
    "stalls": "Save or log less often, or do it in the background.",
    "optimizer": "Use a fused optimizer, or take more samples in each step.",
    "communication": "Accumulate gradients under `no_sync`, take a larger batch, "
    "or use a faster network.",
    "straggler": "Give each rank the same work, or test its node with `trainmark fleet`.",
    "compute": "A lower precision, a compiler, a smaller model or a faster device can help.",
}


def cause_line(diagnosis: Diagnosis) -> str:
    meaning = _MEANINGS[diagnosis.cause].format(share=f"{diagnosis.share:.0%}")
    rank = "" if diagnosis.rank is None else f" It is on rank {diagnosis.rank}."
    return f"Cause: {diagnosis.cause}. {meaning}{rank}"
