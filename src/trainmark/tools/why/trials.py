"""Which fixes to try, and what their runs come to."""

from dataclasses import dataclass

from trainmark.analysis.labels import status_words
from trainmark.analysis.summary import Row
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import ratio_in_words
from trainmark.watcher.fixes import module_of
from trainmark.watcher.fixes.suggestion import Shares, Suggestion
from trainmark.watcher.setup import Setup

# A gain that is surely smaller is not worth a change, and its rounds can stop.
RESOLUTION = 0.03


@dataclass(frozen=True)
class Trial:
    name: str
    suggestion: Suggestion
    row: Row

    @property
    def speedup(self) -> Estimate | None:
        is_timed = self.row.of.status == "ok" and self.row.speedup
        return self.row.speedup.ratio if is_timed and self.row.speedup else None

    @property
    def change(self) -> str:
        words, place = self.suggestion.words, self.suggestion.place
        said = (
            f"{place.file}, line {place.line}: {words}."
            if place
            else f"{words[0].upper()}{words[1:]}."
        )
        return said + " It lowers precision." * self.suggestion.lowers_precision

    @property
    def objection(self) -> str:
        """Why it is not recommended. The verdicts' error rate holds over all trials together."""
        of, ratio = self.row.of, self.speedup
        if of.status != "ok":
            return f"it could not be timed ({status_words(of.status)})"
        if self.row.audit.verdict == "disagrees":
            return "it computes something else"
        if ratio is None or ratio.low is None:
            return "it had too few rounds for an interval"
        if ratio.tells_nothing:
            return "the runs cannot tell whether it helps"
        reasons = {"faster": "", "slower": "it is slower", "same": "it makes no difference"}
        return reasons.get(self.row.verdict or "", "no gain was shown")

    @property
    def minutes_saved(self) -> float | None:
        """Of each hour that the script trains for now."""
        return 60 * (1 - 1 / self.speedup.value) if self.speedup and not self.objection else None

    @property
    def at(self) -> str:
        """Its speed-up as the end of a sentence, where that says anything."""
        if not self.speedup or self.speedup.tells_nothing:
            return ""
        return f", {'' if self.speedup.is_too_wide else 'at '}{ratio_in_words(self.speedup)}"


def suggestions(names: tuple[str, ...], setup: Setup, shares: Shares) -> dict[str, Suggestion]:
    found = {name: module_of(name).suggest(setup, shares) for name in names}
    return {name: suggestion for name, suggestion in found.items() if suggestion}


def asked_for(name: str, suggestion: Suggestion) -> str:
    return f"{name}={suggestion.number}" if suggestion.number else name


def best_first(trials: list[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: -(trial.speedup.value if trial.speedup else 0))
