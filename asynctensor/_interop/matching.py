"""The one matcher: pair the tensors of a source with the arrays that are to hold them, and report what differs.

Pairs are made by name. A target needs no source of its own if it is tied to one that has, since a file may hold a tied
weight under one name. Where tied targets each have a source, only one can be written, so the sources must be the same
tensor or have the same values. `Match.doubles` lists those whose values the verb has to compare.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, cast

from asynctensor._engine.region import Shape
from asynctensor._engine.regions import pick, repeats
from asynctensor._errors import MismatchError
from asynctensor._interop.capture import label
from asynctensor._trees.parts import differences
from asynctensor._trees.walk import Branch
from asynctensor.layout._dtypes import DType, cast_problem

_MOST_LISTED = 20  # in a message; the error's attributes have them all


class Side(NamedTuple):
    """Columns that describe the sources or the targets. The mappings are by row."""

    names: Sequence[str]
    shapes: Sequence[Shape]
    dtypes: Sequence[DType] | None = None  # None if any will do
    ties: Mapping[int, int] = {}  # the first row that is the same tensor
    composites: Mapping[int, Sequence[Branch]] = {}  # those that a part lies in, innermost first


class Rules(NamedTuple):
    role: str = "out"  # what messages call the targets
    cast: bool = False
    strict: bool = True  # whether each source needs a target
    needs_source: Callable[[str], bool] | None = None  # by a target's name; by default each does
    offered: Collection[str] = ()  # the options of the call, which are all that a message may advise
    # For a target of another shape: None if it can be resized, and otherwise why not, which may be empty.
    resize_obstacle: Callable[[int, Shape], str | None] | None = None


class Match:
    """A caller may add to the lists of differences, or excuse some, before `raise_unless_fits`."""

    def __init__(self, sources: Side, targets: Side, rules: Rules) -> None:
        self._sources = sources
        self._targets = targets
        self._rules = rules
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.problems: list[str] = []
        self.filled_through_ties: dict[int, int] = {}  # for a target without a source, that of one it is tied to
        self.target_of: list[int | None]  # by source
        if list(sources.names) == targets.names:
            self.target_of = list(range(len(sources.names)))
            if sources.shapes != targets.shapes or sources.dtypes != targets.dtypes:
                self._compare_pairs()
        else:
            by_name = {name: row for row, name in enumerate(targets.names)}
            self.target_of = [by_name.pop(name, None) for name in sources.names]
            self._find_unpaired(by_name.values())
            self._compare_pairs()
        if targets.composites:
            self._compare_composites()

    def pairs(self) -> list[tuple[int, int]]:
        """Each source that has a target, with that."""
        return [(source, target) for source, target in enumerate(self.target_of) if target is not None]

    def paired_sources(self) -> Sequence[int]:
        if None in self.target_of:
            return [source for source, _ in self.pairs()]
        return range(len(self.target_of))

    def written_sources(self) -> Sequence[int]:
        """One for each array that is filled, however many names it has."""
        repeated = self.repeated()
        if not repeated:
            return self.paired_sources()
        return [source for source in self.paired_sources() if source not in repeated]

    def targets_of(self, paired_sources: Sequence[int]) -> list[int]:
        return cast(list[int], pick(self.target_of, paired_sources))

    def repeated(self) -> dict[int, int]:
        """For each source whose target is tied to that of an earlier one, the source that is written there."""
        ties = self._targets.ties
        if not ties:
            return {}
        return repeats((source, ties.get(target, target)) for source, target in self.pairs())

    def doubles(self) -> dict[int, int]:
        """Those of `repeated` that are not known to be one tensor. If their values differ, one would be lost."""
        ties = self._sources.ties
        repeated = self.repeated().items()
        return {row: first for row, first in repeated if ties.get(row, row) != ties.get(first, first)}

    def add_differing(self, source: int, first: int) -> None:
        """Note that a pair of `doubles` has different values."""
        names = self._sources.names
        self.problems.append(f"{names[first]!r} and {names[source]!r} differ, but are one array in {self._rules.role}")

    def raise_unless_fits(self, source_name: str) -> None:
        if not (self.missing or self.unexpected or self.problems):
            return
        role = self._rules.role
        lines = [f"{source_name} does not fit {role}:"]
        if self.missing:
            lines.append(f"no source for {listed(list(map(repr, self.missing)))}")
        if self.unexpected:
            lines.append(f"no place in {role} for {listed(list(map(repr, self.unexpected)))}")
        if self.problems:
            lines.append(listed(self.problems, "\n  "))
        if advice := self._advice():
            lines.append(f"{'; '.join(advice)}.")
        raise MismatchError("\n  ".join(lines), self.missing, self.unexpected)

    def _advice(self) -> list[str]:
        advice = {}
        if self.missing or self.unexpected:
            advice["rename"] = "rename= maps names"
            advice["keys"] = "keys= selects them"
        if self.unexpected:
            advice["strict"] = f"strict=False skips those that {self._rules.role} lacks"
        if self.missing:
            advice["missing"] = 'missing="keep" leaves those without a source as they are'
        return [text for option, text in advice.items() if option in self._rules.offered]

    def _find_unpaired(self, unpaired_targets: Collection[int]) -> None:
        targets = self._targets
        needs_source = self._rules.needs_source
        if self._rules.strict:
            paired = zip(self._sources.names, self.target_of, strict=True)
            self.unexpected = [name for name, target in paired if target is None]
        if not unpaired_targets:
            return
        pairs = self.pairs()
        source_of = {targets.ties.get(target, target): source for source, target in reversed(pairs)}
        begun = {id(targets.composites[target][-1]) for _, target in pairs if target in targets.composites}
        for target in unpaired_targets:
            source = source_of.get(targets.ties.get(target, target))
            if source is not None:
                self.filled_through_ties[target] = source
                continue
            # New codes with old scales would be a tensor that nobody saved.
            is_part_of_begun = target in targets.composites and id(targets.composites[target][-1]) in begun
            if needs_source is None or is_part_of_begun or needs_source(targets.names[target]):
                self.missing.append(targets.names[target])

    def _compare_pairs(self) -> None:
        sources = self._sources
        targets = self._targets
        for source, target in self.pairs():
            if sources.shapes[source] != targets.shapes[target]:
                self._add_problem(source, self._shape_problem(sources.shapes[source], target))
            if sources.dtypes and targets.dtypes and sources.dtypes[source] is not targets.dtypes[target]:
                may_cast = source not in sources.composites
                self._add_problem(source, self._dtype_problem(sources.dtypes[source], targets.dtypes[target], may_cast))

    def _add_problem(self, source: int, problem: str | None) -> None:
        if problem is not None:
            self.problems.append(f"{label(self._sources.names[source])} {problem}")

    def _shape_problem(self, shape: Shape, target: int) -> str | None:
        problem = f"has shape {shape}, but {self._targets.shapes[target]} in {self._rules.role}"
        if self._rules.resize_obstacle is None:
            return problem
        obstacle = self._rules.resize_obstacle(target, shape)
        if obstacle is None:
            return None
        return f"{problem} ({obstacle})" if obstacle else problem

    def _dtype_problem(self, dtype: DType, wanted: DType, may_cast: bool) -> str | None:
        problem = f"has dtype {dtype.name}, but {wanted.name} in {self._rules.role}"
        if not (may_cast and dtype.kind == wanted.kind == "f"):
            return problem
        if obstacle := cast_problem(dtype, wanted):
            return obstacle
        if self._rules.cast:
            return None
        if "cast" in self._rules.offered:
            return f"{problem}; cast=True allows that"
        return problem

    def _compare_composites(self) -> None:
        sources = self._sources
        targets = self._targets
        parts = [
            (sources.names[source], sources.composites.get(source, ()), targets.composites[target])
            for source, target in self.pairs()
            if target in targets.composites
        ]
        self.problems += differences(parts, self._rules.role)


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """The first few of `items`, for a message."""
    text = separator.join(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        text += f"{separator}and {len(items) - _MOST_LISTED} more"
    return text
