"""Which committed steps to remove, and which is best. Nothing here touches a store."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

from asynctensor._runtime.arguments import whole_number

Metrics = Mapping[str, float]


class Step(Protocol):
    number: int

    def is_whole(self, limit: int) -> bool:
        """`limit` is the one that it would count towards. Under a large one, the answer may be a few saves old."""

    def metrics(self) -> Metrics | None:
        """None where they cannot be told for now."""


S = TypeVar("S", bound=Step)
T = TypeVar("T")


class Retention(NamedTuple):
    """Its methods take steps oldest first."""

    keep: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_by: tuple[str, str] | None = None

    @classmethod
    def checked(cls, keep: object, keep_every: object, keep_best: object, best_by: object) -> Self:
        """From a caller's arguments."""
        last = _count("keep", keep)
        every = _count("keep_every", keep_every)
        best = _count("keep_best", keep_best)
        match best_by:
            case None if best is not None:
                raise ValueError('keep_best needs best_by, such as best_by=("loss", "min")')
            case None:
                return cls(last, every)
            case (str(metric), "min" | "max" as direction):
                return cls(last, every, best, (metric, direction))
            case (str(), str(direction)):
                raise ValueError(f"the direction in best_by is {direction!r}; it must be 'min' or 'max'")
        raise TypeError(f'best_by must be a metric and a direction, such as ("loss", "min"), not {best_by!r:.80}')

    def checked_best_by(self) -> tuple[str, str]:
        if self.best_by is None:
            raise ValueError('no step is best without best_by; give the Checkpointer one, such as ("loss", "min")')
        return self.best_by

    def checked_metrics(self, metrics: object) -> dict[str, float]:
        """Check a caller's `metrics=`. An array of one element is a number, and reading it waits for its device."""
        if metrics is None:
            return {}
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a mapping from names to numbers, not a {type(metrics).__name__}")
        checked = {}
        for name, value in metrics.items():
            if not isinstance(name, str):
                raise TypeError(f"the names of metrics must be strings, not {name!r:.80}")
            checked[str.__str__(name)] = _number(name, value)
        if checked and self.best_by is not None and self.best_by[0] not in checked:
            raise ValueError(
                f"best_by names the metric {self.best_by[0]!r}, but the metrics are {list(checked)!r:.300}; "
                "correct the name, or give NaN for it in a step that is not to be ranked"
            )
        return checked

    def ranked(self, steps: Sequence[T], metrics_of: Callable[[T], Metrics | None]) -> list[T]:
        """Give those that have the metric, best first. Of equals, the one committed first is the better."""
        metric, direction = self.checked_best_by()
        scored = []
        for step in steps:
            score = (metrics_of(step) or {}).get(metric, math.nan)
            if not math.isnan(score):
                scored.append((step, score))
        scored.sort(key=lambda pair: pair[1], reverse=direction == "max")
        return [step for step, _ in scored]

    def expired(self, steps: Sequence[S]) -> list[S]:
        """A damaged step counts towards no limit. It stays until it is older than all that `keep` holds."""
        old = [step for step in self._before_kept(steps) if not self._is_periodic(step.number)]
        if not old or self.keep_best is None:
            return old
        unranked = {step.number for step in steps if step.metrics() is None}
        best = self._best([step for step in steps if step.number not in unranked], self.keep_best)
        spared = unranked | best
        # The look at whether it is whole may have put a step in doubt too.
        return [step for step in old if step.number not in spared and step.metrics() is not None]

    def _before_kept(self, steps: Sequence[S]) -> Sequence[S]:
        if self.keep is None or len(steps) <= self.keep:
            return []
        kept = 0
        for position in reversed(range(len(steps))):
            if steps[position].is_whole(self.keep):
                kept += 1
            if kept == self.keep:
                return steps[:position]
        return []

    def _best(self, steps: Sequence[S], count: int) -> set[int]:
        best: set[int] = set()
        for step in self.ranked(steps, lambda step: step.metrics()):
            if step.is_whole(count):
                best.add(step.number)
            if len(best) == count:
                break
        return best

    def _is_periodic(self, number: int) -> bool:
        return self.keep_every is not None and number % self.keep_every == 0


def _count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, least=1)


def _number(name: str, value: object) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str | bytes):  # which `float` would parse
            raise TypeError
        return float(number)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"the metric {name!r} must be one real number, not {value!r:.80}") from None
