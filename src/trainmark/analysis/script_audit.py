"""Whether two scripts compute the same first steps, and if not, what differs.

A difference counts only on equal terms: the same weights, samples and random draws. Each side has
also run from weights that were nudged by rounding, which shows how much difference means nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from trainmark.analysis.audit_verdict import Audit
from trainmark.records.first_steps import FirstSteps, Parameter


class Floors(NamedTuple):
    """Relative errors that are allowed even if the nudge did less."""

    weights: float
    loss: float
    gradients: float  # all of the first step's together
    one_gradient: float
    later: float  # in the next steps, which start from weights that already differ
    updates: float
    matters: float  # the least share of all gradients' norm at which a parameter's is checked


FLOAT32 = Floors(1e-4, 2e-6, 1e-3, 0.05, 0.05, 0.02, 1e-3)
COARSER = Floors(1e-2, 1e-3, 0.01, 0.15, 0.15, 0.15, 0.02)
FACTOR = 4  # on what the nudge did
_OF_ONE = 1.5  # more, since one parameter's sketch is itself rough
_BLUNT = 0.5  # with so much allowed, a doubled or halved gradient can pass
# A ReLU that rounding tips over moves the gradients before it by less than this, and no loss.
_KINK, _GROWTH = 0.05, 30
_SAME_SETTING = 1e-4
_SETTINGS = {
    "lr": "learning rate",
    "learning_rate": "learning rate",
    "weight_decay": "weight decay",
}

Pair = tuple[Parameter, Parameter]
Series = Callable[[Parameter], list[list[float]]]


def gradients(parameter: Parameter) -> list[list[float]]:
    return parameter.gradients


def updates(parameter: Parameter) -> list[list[float]]:
    return parameter.updates


def audit_script(mine: list[FirstSteps], theirs: list[FirstSteps], name: str) -> Audit:
    """Each side is its plain run and its nudged one. `name` is what the other side is called."""
    return _Comparison(mine, theirs, name).audit()


class _Comparison:
    def __init__(self, mine: list[FirstSteps], theirs: list[FirstSteps], name: str) -> None:
        self.mine, self.theirs, self.name = mine[0], theirs[0], name
        self.sides = mine, theirs
        self.pairs = _matched(self.mine, self.theirs)
        self.nudged = [_matched(side[1], side[0]) for side in self.sides]
        is_exact = {self.mine.precision, self.theirs.precision} == {"float32"}
        self.floors = FLOAT32 if is_exact else COARSER
        has_gradients = all(any(map(gradients, side.parameters)) for side in (mine[0], theirs[0]))
        self.first, self.words = (gradients, "gradients") if has_gradients else (updates, "updates")

    def audit(self) -> Audit:
        mine, theirs, name = self.mine, self.theirs, self.name
        if not self.pairs:
            return Audit(
                "unknown", f"Its parameters are not those of {name}, so they cannot be compared."
            )
        if mine.samples[0] != theirs.samples[0]:
            said = f"it takes {mine.samples[0]:g} samples a step, and {name} {theirs.samples[0]:g}."
            drops = self._same_samples() and mine.loaded and mine.loaded == theirs.loaded
            if drops and mine.passes == theirs.passes:
                return Audit("disagrees", f"The batches differ: from the same loader, {said}")
            return Audit("unknown", f"The batches differ: {said}")
        if fault := next(self._faults_on_any_terms(), None):
            return Audit("disagrees", fault)
        if _error(self.pairs, lambda each: [each.weights], 0) > self.floors.weights:
            return Audit(
                "unknown", f"It starts from other weights than {name}. Give both one seed."
            )
        for step, found in self._differences():
            if unequal := self._unequal_terms(step):
                return unequal
            return Audit(found.verdict, f"{found.detail}{self._about_the_batches(step)}")
        if self._allowed(self.first, 0, 0) >= _BLUNT:
            repeats = all(side[0].batches == side[1].batches for side in self.sides)
            cause = "Rounding alone moves" if repeats else "Two runs from one seed differ in"
            return Audit(
                "unknown", f"{cause} its {self.words} so much that a fault would not show."
            )
        error = _error(self.pairs, self.first, 0)
        is_doubtful = error > self._allowed(self.first, 0, self.floors.gradients) / 2
        if is_doubtful and (other_input := self._about_the_batches(0).strip()):
            return Audit("unknown", f"{other_input} Rounding may hide what that does.")
        return Audit(
            "agrees",
            f"Its first {len(mine.samples)} steps match those of {name}: the first {self.words} "
            f"differ by {error:.1g}, where "
            f"{self._allowed(self.first, 0, self.floors.gradients):.1g} is allowed.",
        )

    def _faults_on_any_terms(self) -> Iterator[str]:
        mine, theirs, name = self.mine, self.theirs, self.name
        if mine.ranks_agree is False and theirs.ranks_agree is not False:
            yield "Its ranks make different updates, so they do not share their gradients."
        if theirs.ranks_agree is False and mine.ranks_agree:
            yield f"The ranks of {name} make different updates, and its own do not."
        if mine.keeps_gradients and theirs.keeps_gradients is False:
            yield "In step 2, the gradients of step 1 are still there. Is zero_grad missing?"
        for one, other, where in ((0, 1, ""), (1, 0, f" in {name}")):
            least = 1e-3 * self.floors.matters * _norm(pair[other] for pair in self.pairs)
            lost = [
                p for p in self.pairs if _always_trains(p[other], least) and _never_trains(p[one])
            ]
            if lost:
                yield f"The {self.words} of {self._named(lost)} are missing{where}."
        for module in (each for each in mine.modes if each in theirs.modes):
            if mine.modes[module] != theirs.modes[module]:
                ours, others = (
                    ("training", "eval()") if mine.modes[module] else ("eval()", "training")
                )
                yield f"`{module}` is in {ours} mode, and in {name} it is in {others} mode."
        for step in range(len(mine.samples)):
            yield from self._other_settings(step)
        inputs = [[sorted(each.values()) for each in side.batches] for side in (mine, theirs)]
        if (
            inputs[0][0] == inputs[1][0] != inputs[1][1]
            and inputs[0][0] == inputs[0][1] == inputs[0][2]
        ):
            yield (
                f"The batches differ: it trains on its first one again and again, and {name} does "
                "not."
            )

    def _other_settings(self, step: int) -> Iterator[str]:
        found: dict[tuple[str, float, float], list[Pair]] = {}
        for own, other in self.pairs:
            if step < min(len(own.settings), len(other.settings)):
                ours, others = (
                    self.mine.settings[own.settings[step]],
                    self.theirs.settings[other.settings[step]],
                )
                for key in (key for key in ours if key in others):
                    if not math.isclose(ours[key], others[key], rel_tol=_SAME_SETTING):
                        found.setdefault((key, ours[key], others[key]), []).append((own, other))
        for (key, value, usual), pairs in found.items():
            when = f" in step {step + 1}" if step else ""
            yield (
                f"The {_SETTINGS.get(key, f'optimizer setting `{key}`')} of {self._named(pairs)} "
                "is "
                f"{value:.5g}{when}, and in {self.name} it is {usual:.5g}."
            )

    def _differences(self) -> Iterator[tuple[int, Audit]]:
        """The first is the cause of the others."""
        floors, first = self.floors, _error(self.pairs, self.first, 0)
        least = floors.gradients if self.first is gradients else floors.later
        allowed = self._allowed(self.first, 0, least)
        if first > allowed and (first > _KINK or self._reaches_the_output()):
            yield 0, Audit("disagrees", self._described(self.first, 0, allowed))
        if odd := self._odd_parameters(0):
            yield 0, Audit("disagrees", self._described(self.first, 0, floors.one_gradient, odd))
        if (ratio := self._unclipped_ratio()) and abs(math.log(ratio)) > max(
            allowed, floors.updates
        ):
            yield (
                0,
                Audit(
                    "disagrees",
                    f"Before clipping, all gradients are {_times(ratio)} as large as in "
                    f"{self.name}.",
                ),
            )
        if self.first is updates and self._loss_error() > max(
            floors.gradients, FACTOR * self._loss_noise()
        ):
            yield (
                0,
                Audit(
                    "disagrees",
                    f"Its first loss is {self.mine.losses[0]:.5g}, and that of {self.name} is "
                    f"{self.theirs.losses[0]:.5g}.",
                ),
            )
        grown = min(_GROWTH * first, _BLUNT) if floors is FLOAT32 else 0
        for step in range(len(self.mine.samples)):
            for series, floor in (
                (gradients, floors.later),
                (updates, floors.updates if not step else floors.later),
            ):
                allowed_here = self._allowed(series, step, max(floor, grown))
                if (step or series is not self.first) and _error(
                    self.pairs, series, step
                ) > allowed_here:
                    yield step, Audit("disagrees", self._described(series, step, allowed_here))
        if first > allowed:
            yield (
                0,
                Audit(
                    "unknown",
                    f"Its first gradients differ from those of {self.name} by {first:.1%}, and "
                    "its loss does not. A ReLU that rounding tips over can do that.",
                ),
            )

    def _allowed(self, series: Series, step: int, floor: float) -> float:
        return max(floor, *(FACTOR * _error(pairs, series, step) for pairs in self.nudged))

    def _significant(self, step: int) -> list[Pair]:
        pairs = [p for p in self.pairs if all(len(self.first(each)) > step for each in p)]
        sizes = [math.hypot(*self.first(other)[step]) for _, other in pairs]
        least = self.floors.matters * math.hypot(*sizes)
        return [pair for pair, size in zip(pairs, sizes, strict=True) if size > least]

    def _odd_parameters(self, step: int) -> list[Pair]:
        """A small parameter's fault hardly shows in all gradients together."""
        noise = [{p[1].name: _error([p], self.first, step) for p in pairs} for pairs in self.nudged]
        floor = self._allowed(self.first, step, self.floors.one_gradient)
        return [
            pair
            for pair in (self._significant(step) if self.first is gradients else ())
            if _error([pair], gradients, step)
            > max(
                floor,
                *(
                    _OF_ONE * FACTOR * own.get(each.name, 0)
                    for own, each in zip(noise, pair, strict=True)
                ),
            )
        ]

    def _reaches_the_output(self) -> bool:
        if self.floors is not FLOAT32 or self._loss_error() > max(
            self.floors.loss, FACTOR * self._loss_noise()
        ):
            return True
        least = min((_error([pair], self.first, 0) for pair in self._significant(0)), default=0)
        return least > self._allowed(self.first, 0, self.floors.gradients / 10)

    def _loss_error(self) -> float:
        return _relative(self.mine.losses[:1], self.theirs.losses[:1])

    def _loss_noise(self) -> float:
        return max(_relative(side[0].losses[:1], side[1].losses[:1]) for side in self.sides)

    def _unclipped_ratio(self) -> float | None:
        norms = [*self.mine.unclipped[:1], *self.theirs.unclipped[:1]]
        is_alike = len(self.mine.unclipped) == len(self.theirs.unclipped)
        return norms[0] / norms[1] if is_alike and norms and all(norms) else None

    def _described(
        self, series: Series, step: int, allowed: float, pairs: list[Pair] | None = None
    ) -> str:
        what = "gradients" if series is gradients else "updates"
        every = [p for p in self.pairs if all(len(series(each)) > step for each in p)]
        if pairs is None:
            moved = [p for p in self._significant(step) if _error([p], series, step) > allowed / 2]
            pairs = moved if 0 < len(moved) < len(self._significant(step)) / 2 else every
        ours, others = (_joined(pairs, side, series, step) for side in (0, 1))
        whose = f"all {what}" if pairs is every else f"the {what} of {self._named(pairs)}"
        subject = f"In step {step + 1}, {whose}" if step else whose[0].upper() + whose[1:]
        error, size = _relative(ours, others), math.hypot(*others)
        ratio = math.hypot(*ours) / size if size else 0
        if ratio and _relative(ours, [ratio * each for each in others]) < 0.2 * error:
            return f"{subject} are {_times(ratio)} as large as in {self.name}."
        said = (
            f"{subject} differ from those of {self.name} by {_percent(error)}, where "
            f"{_percent(allowed)} is allowed."
        )
        losses = self.mine.losses[step], self.theirs.losses[step]
        if f"{losses[0]:.5g}" != f"{losses[1]:.5g}":
            return f"{said} The loss is {losses[0]:.5g}, against {losses[1]:.5g}."
        return said

    def _same_samples(self) -> bool:
        return bool(set(self.mine.marks) & set(self.theirs.marks))

    def _same_inputs(self, step: int) -> bool:
        ours, others = (set(side.batches[step].values()) for side in (self.mine, self.theirs))
        return ours == others and bool(ours or self._same_samples())

    def _unequal_terms(self, step: int) -> Audit | None:
        mine, theirs, name = self.mine, self.theirs, self.name
        if self.first is updates:  # Keras's batches are seen only before they are cut
            is_known = self._same_inputs(0) or self._same_samples()
            return (
                None
                if is_known
                else Audit("unknown", f"Its batches cannot be seen, or are not those of {name}.")
            )
        if mine.draws_in_model != theirs.draws_in_model:
            return Audit(
                "unknown",
                f"Its steps draw other random numbers than those of {name}, which would explain "
                "why they differ.",
            )
        if all(map(self._same_inputs, range(step + 1))):
            return None
        if self._same_inputs(0) or not self._same_samples():
            if rescaled := self._rescaled_input():
                return Audit("disagrees", rescaled)
            return Audit(
                "unknown", f"The batches differ from those of {name}, perhaps only in their order."
            )
        if (mine.draws_between, mine.passes) != (theirs.draws_between, theirs.passes):
            return Audit(
                "unknown",
                f"The batches differ from those of {name}, perhaps only in their random draws.",
            )
        return None

    def _rescaled_input(self) -> str | None:
        """No order of the data makes every batch twice as large."""
        for name in self.mine.sizes[0] if self.mine.sizes else ():
            ours, others = (
                [step.get(name, 0.0) for step in s.sizes] for s in (self.mine, self.theirs)
            )
            is_steady = all(0 < max(each) < 1.25 * min(each) for each in (ours, others))
            if is_steady and not 0.5 < (ratio := fmean(ours) / fmean(others)) < 2:
                return (
                    f"The batches differ: {_input(name)} is {_times(ratio)} as large as in "
                    f"{self.name}."
                )
        return None

    def _about_the_batches(self, step: int) -> str:
        ours, others = self.mine.batches[step], self.theirs.batches[step]
        if lost := [
            name for name in others if name not in ours and others[name] not in ours.values()
        ]:
            return f" The batches differ: its model gets no {_input(lost[0]).removeprefix('the ')}."
        changed = [name for name in ours if ours[name] not in others.values()]
        return f" The batches differ in {_input(changed[0])}." if changed else ""

    def _named(self, pairs: list[Pair]) -> str:
        """By the outermost modules whose parameters are all among them."""
        meant = {own.name for own, _ in pairs}
        rest = [
            own.name
            for own, other in self.pairs
            if own.name not in meant and (own.updates or other.updates)
        ]
        if not rest:
            return "all parameters"
        taken = {prefix for name in rest for prefix in _prefixes(name)}
        found = (
            next((p for p in _prefixes(own.name) if p not in taken), own.name) for own, _ in pairs
        )
        names = [f"`{name}`" for name in dict.fromkeys(found)]
        if len(names) > 3:
            names[2:] = [f"{len(names) - 2} more"]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _matched(mine: FirstSteps, theirs: FirstSteps) -> list[Pair]:
    """By name, or else in order. There are none unless all that train have a partner."""
    named = {(each.name, *each.shape): each for each in theirs.parameters}
    pairs = [
        (each, named[key]) for each in mine.parameters if (key := (each.name, *each.shape)) in named
    ]
    trained = [[each for each in side.parameters if each.updates] for side in (mine, theirs)]
    if all({*map(id, own)} <= {id(pair[n]) for pair in pairs} for n, own in enumerate(trained)):
        return pairs
    for ours, others in ((mine.parameters, theirs.parameters), trained):
        if [each.shape for each in ours] == [each.shape for each in others]:
            return list(zip(ours, others, strict=True))
    return []


def _always_trains(parameter: Parameter, least: float) -> bool:
    sizes = parameter.norms or [math.hypot(*each) for each in parameter.updates]
    return bool(sizes) and min(sizes) > least


def _never_trains(parameter: Parameter) -> bool:
    return not any(parameter.norms or [math.hypot(*each) for each in parameter.updates])


def _norm(parameters: Iterable[Parameter]) -> float:
    return math.hypot(*(norm for each in parameters for norm in each.norms[:1]))


def _joined(pairs: list[Pair], side: int, series: Series, step: int) -> list[float]:
    both = (pair for pair in pairs if all(len(series(each)) > step for each in pair))
    return [number for pair in both for number in series(pair[side])[step]]


def _error(pairs: list[Pair], series: Series, step: int) -> float:
    return _relative(*(_joined(pairs, side, series, step) for side in (0, 1)))


def _relative(one: list[float], other: list[float]) -> float:
    """Against the shorter, so that twice as long and half as long are the same error."""
    distance, length = math.dist(one, other), min(math.hypot(*one), math.hypot(*other))
    return distance / length if length else math.inf if distance else 0.0


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _input(name: str) -> str:
    name = name.rstrip("'")
    return f"the model's {name}" if " " in name else f"`{name}`"


def _times(ratio: float) -> str:
    return (
        f"{ratio:#.{2 if abs(math.log(ratio)) > 0.3 and ratio < 10 else 3}g}".rstrip(".") + " times"
    )


def _percent(share: float) -> str:
    return (
        f"{share:.1%}"
        if share < 0.1
        else f"{share:.0%}"
        if share < 100
        else "far more than their size"
    )
