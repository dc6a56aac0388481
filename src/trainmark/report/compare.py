"""`trainmark compare`: two study folders in, a verdict and its exit status out."""

from trainmark.analysis.comparison import (
    PASS,
    REGRESSION,
    TOO_NOISY,
    Compared,
    Comparison,
    Pair,
    Times,
    Verdict,
    compare,
)
from trainmark.analysis.load import load_results
from trainmark.report.compare_view import print_json, print_text
from trainmark.spec.paths import StudyFolder

__all__ = ["PASS", "REGRESSION", "TOO_NOISY", "Compared", "Comparison", "Pair", "Times", "Verdict"]
__all__ += ["compare", "run_compare"]


def run_compare(old: StudyFolder, new: StudyFolder, threshold_percent: float, as_json: bool) -> int:
    comparison = compare(load_results(old), load_results(new), threshold_percent)
    (print_json if as_json else print_text)(comparison)
    return comparison.exit_status
