"""Decide, from the options and a catalog alone, where each tensor goes. These are the first three steps of `tree.py`.

A *row* counts in the catalog, a *position* in the chosen rows, and a *target* in the arrays of `out` or `like`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from asynctensor._devices.place import CPU, Place
from asynctensor._engine.regions import pick, repeats
from asynctensor._engine.streams import CallerStreams
from asynctensor._formats.table import DEVICE_SUFFIX, Table
from asynctensor._interop.destinations import Destinations
from asynctensor._interop.dtensors import Sharding
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.jax_placed import split_place
from asynctensor._interop.frameworks.registry import (
    JAX,
    NUMPY,
    TENSOR,
    TORCH,
    first_that_serves,
    framework_of_origin,
    has_dtype,
    requested_framework,
)
from asynctensor._interop.matching import Match, Rules, Side
from asynctensor._interop.results import Results, all_after_cast, cast_dtype
from asynctensor._io.read.chosen import Chosen, choose
from asynctensor._io.read.delivery import FLAT, Delivery, NewArrays
from asynctensor._io.read.like import Merge, Template
from asynctensor._io.read.mapped import MAPPABLE, check_mappable, refusal
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.packed import as_float4, float4_rows
from asynctensor._io.read.patterns import Pattern
from asynctensor._io.read.selection import Selection
from asynctensor._io.read.shards import cut_to_shards
from asynctensor._io.read.slices import checked_slices
from asynctensor._io.sources.catalog import Catalog
from asynctensor._trees.objects import revivers
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import ABSENT, slots_in, substituted
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import FLOAT4_X2, DType

_TORCH_ON_DEVICE = TORCH.name + DEVICE_SUFFIX


class Planner:
    """Made on the caller's thread, where it checks the options, and adds the streams of their arrays to `streams`."""

    def __init__(self, options: ReadOptions, streams: CallerStreams) -> None:
        _check_combination(options)
        self._options = options
        self.place, framework, placed = split_place(options.place, options.framework)
        if options.mmap:
            check_mappable(self.place, JAX.name if placed else framework)
        self._dtype = cast_dtype(options.dtype)
        self._selection = Selection(options.keys, options.rename)
        self._slices = checked_slices(options.slices)
        self.out: Destinations | None = None
        self.like: Template | None = None
        if options.out is not None:
            self.out = Destinations(options.out, streams, shards=options.fills_shards)
            for row, dtensor in self.out.dtensors.items():
                Sharding.checked(dtensor, self.out.names[row])
        if options.like is not None:
            requested_framework(framework, self.place)  # it is checked, although the template's arrays decide
            self.results = Results(None, None, streams)
            self.like = Template(options.like, self.place, placed, self.results)
        elif options.out is None or options.allocates_rest:
            self.results = Results(self.place, framework, streams, placed)
            self.results.expect_any(self.place)
            if options.patterns is not None:
                for place in options.patterns.places():
                    self.results.expect_any(place)
        else:
            self.results = Results(None, framework, streams, placed)

    @property
    def selects(self) -> bool:
        """Whether `keys` or `rename` was given."""
        return bool(self._selection)

    @property
    def runs_callers_code(self) -> bool:
        """Whether `plan` may, and so may block."""
        return self.selects or self._slices is not None or self.like is not None

    def choose_tensors(self, catalog: Catalog) -> Chosen:
        """The first step alone, in the order of the keys, for a verb that gives no tree.

        Only a key can then ask for what cannot be read.
        """
        if self._selection.has_keys:
            self._check_readable(catalog)
        chosen = choose(catalog, self._selection, self._slices, makes_objects=False)
        order = self._selection.order_of(pick(catalog.table.names, chosen.rows), chosen.names)
        chosen.names = pick(chosen.names, order)
        chosen.rows = pick(chosen.rows, order)
        return chosen

    def _check_readable(self, catalog: Catalog) -> None:
        wanted = None
        if self.like is not None:
            wanted = self.like.names
        elif self.out is not None and not self._options.allocates_rest:
            wanted = self.out.names
        keys_option = "keys={!r}" if "keys" in self._options.offered else None
        self._selection.check_readable(catalog.table, catalog.name, wanted, keys_option)

    def plan(self, catalog: Catalog) -> Delivery:
        """All three steps. Raises MismatchError with all the differences from `out` or `like`."""
        self._check_readable(catalog)
        makes_objects = self.like is not None or not self._selection.has_keys
        chosen = choose(catalog, self._selection, self._slices, makes_objects=makes_objects)
        chosen.catalog = self._with_float4(chosen)
        table = chosen.catalog.table
        delivery = Delivery(chosen, FLAT, dim_orders=table.dim_orders.copy())
        if not self._selection and table.tree is not None:
            delivery.skeleton = table.skeleton
        replacements: dict[int, Skeleton] = {}  # for branches of the file's tree, by their ids
        if self.like is not None:
            self._plan_like(delivery, self.like)
        elif self.out is not None:
            replacements = self._plan_out(delivery, self.out)
        else:
            self._plan_new(delivery, range(len(chosen.rows)))
        for node in chosen.objects:
            replacements[id(node)] = replace(node, rebuild=partial(self._revive, node.metadata))
            for row in slots_in(node):
                delivery.new.add(row, NUMPY, CPU, table.dtypes[row])
        if replacements:
            delivery.skeleton = substituted(delivery.skeleton, replacements)
            chosen.values = {name: substituted(node, replacements) for name, node in chosen.values.items()}
        return delivery

    def _plan_new(self, delivery: Delivery, positions: Sequence[int], patterns: Mapping[int, Pattern] = {}) -> None:
        """Give new arrays to the tensors at these positions of the chosen rows. `patterns` are by row."""
        chosen = delivery.chosen
        table = chosen.catalog.table
        ties = self.ties_of_results(chosen)
        rows = pick(chosen.rows, positions)
        places, sources = self._places_and_sources(table, rows)
        if patterns:
            for at, row in enumerate(rows):
                if row in patterns:
                    places[at] = patterns[row].place or places[at]
                    sources[at] = TORCH
        dtypes = self.dtypes_after_cast(chosen.catalog, rows)
        frameworks = self.results.choose_all(places, dtypes, sources, pick(chosen.names, positions))
        delivery.new = NewArrays(rows, frameworks, places, dtypes)
        if ties:
            tied = {*ties, *ties.values()}
            again = repeats(
                (at, (ties.get(each, each), dtypes[at], places[at]))
                for at, each in enumerate(positions)
                if each in tied
            )
            delivery.tied = {rows[at]: rows[first] for at, first in again.items()}
            delivery.new = delivery.new.take([at for at in range(len(rows)) if at not in again])

    def ties_of_results(self, chosen: Chosen) -> dict[int, int]:
        """As `Chosen.ties`, for new arrays. JAX's are never tied, as it refuses to have one buffer donated twice."""
        return {} if self.results.requested is JAX else chosen.ties()

    def _plan_out(self, delivery: Delivery, out: Destinations) -> dict[int, Skeleton]:
        """Gives the caller's own composite arrays, by the ids of the file's branches whose place they take."""
        chosen = delivery.chosen
        sources = self._sources(chosen)
        rules = self._rules("out", chosen, out.names)
        targets = out.side(chosen.names)
        if self._options.spare:
            targets, rules = _without_unfit(sources, targets, rules, self._options.spare)
        delivery.match = match = Match(sources, targets, rules)
        match.raise_unless_fits(chosen.catalog.name)
        patterns = self._patterns_of_rest(chosen, match)
        cut_to_shards(delivery, out, match, patterns)

        paired = match.paired_sources()
        leaves = pick(out.given_leaves, match.targets_of(paired))
        delivery.arrays.update(zip(pick(chosen.rows, paired), leaves, strict=True))
        written = match.written_sources()
        delivery.filled = pick(chosen.rows, written)
        delivery.targets = out.regions.take(match.targets_of(written))
        if len(paired) < len(chosen.rows):
            others = [position for position, target in enumerate(match.target_of) if target is None]
            if self._options.allocates_rest:
                self._plan_new(delivery, others, patterns)
            else:
                delivery.arrays.update(dict.fromkeys(pick(chosen.rows, others), ABSENT))

        originals = {}
        for position, composites in sources.composites.items():
            target = match.target_of[position]
            if target is not None and target in out.composites:
                originals[id(composites[-1])] = out.composites[target][-1].original
        return originals

    def _patterns_of_rest(self, chosen: Chosen, match: Match) -> dict[int, Pattern]:
        """By row, for the tensors that have no target."""
        found: dict[int, Pattern] = {}
        patterns = self._options.patterns
        if patterns is None:
            return found
        table = chosen.catalog.table
        for name, row, target in zip(chosen.names, chosen.rows, match.target_of, strict=True):
            if target is not None:
                continue
            pattern = patterns.find(name, table.shapes[row])
            if pattern is None and self.place.is_host and table.origins and table.origins[row] == _TORCH_ON_DEVICE:
                pattern = patterns.for_device_tensor(name, table.shapes[row])
            if pattern is not None:
                found[row] = pattern
        return found

    def _plan_like(self, delivery: Delivery, template: Template) -> None:
        chosen = delivery.chosen
        table = chosen.catalog.table
        targets = template.side()
        rules = self._rules("like", chosen, template.names)
        match = Match(self._sources(chosen), targets, rules)

        # Two names share an array only if both the template and the file tie them.
        shared = match.repeated()
        for position in match.doubles():
            del shared[position]
        row_of = {}
        for position, target in match.pairs():
            row_of[target] = row = chosen.rows[shared.get(position, position)]
            if position not in shared:
                form = template.forms[target]
                delivery.new.add(row, form.framework, form.place, form.dtype)
                if form.dim_order is not None:
                    delivery.dim_orders[row] = form.dim_order
                if form.requires_grad is not None:
                    delivery.parameters[row] = form.requires_grad
        for target, position in match.filled_through_ties.items():
            row_of[target] = chosen.rows[shared.get(position, position)]

        merge = Merge(template, chosen, self._selection, match, rules, row_of)
        match.raise_unless_fits(chosen.catalog.name)
        delivery.skeleton = merge.skeleton
        chosen.objects = merge.objects
        for row in merge.scalar_rows:
            origin = table.origins[row] if table.origins else ""
            framework = first_that_serves([self._source_kind(origin), NUMPY], CPU, table.dtypes[row])
            if framework is JAX:
                framework = template.maker.jax_arrays(None, committed=False, weak=True)
            delivery.new.add(row, framework, CPU, table.dtypes[row])

    def _sources(self, chosen: Chosen) -> Side:
        table = chosen.catalog.table
        composites = {}
        if parts := composite_of_slots(table.skeleton):
            composites = {position: parts[row] for position, row in enumerate(chosen.rows) if row in parts}
        dtypes = self.dtypes_after_cast(chosen.catalog, chosen.rows)
        return Side(chosen.names, pick(table.shapes, chosen.rows), dtypes, chosen.ties(), composites)

    def _rules(self, role: str, chosen: Chosen, target_names: Sequence[str]) -> Rules:
        options = self._options
        needs_source: Callable[[str], bool] = _never
        if options.missing == "error":
            needs_source = self._selection.to_be_filled(chosen.names, target_names)
        strict = options.strict and not (role == "out" and options.allocates_rest)
        return Rules(role, options.cast, strict, needs_source, options.offered)

    def dtypes_after_cast(self, catalog: Catalog, rows: Sequence[int]) -> list[DType]:
        dtypes = pick(catalog.table.dtypes, rows)
        if self._dtype is None:
            return dtypes
        parts = catalog.parts()
        return all_after_cast(dtypes, self._dtype, {at for at, row in enumerate(rows) if row in parts})

    def _places_and_sources(self, table: Table, rows: Sequence[int]) -> tuple[list[Place], list[Framework | None]]:
        """Where each row's new array goes, and the kind that it has of its own."""
        if not table.origins:
            return [self.place] * len(rows), [None] * len(rows)
        origins = pick(table.origins, rows)
        place_of = {}
        kind_of = {}
        for origin in set(origins):
            place_of[origin] = self._place_for(on_device=origin.endswith(DEVICE_SUFFIX))
            kind_of[origin] = self._source_kind(origin)
        return list(map(place_of.__getitem__, origins)), list(map(kind_of.__getitem__, origins))

    def _place_for(self, *, on_device: bool) -> Place:
        if self._options.keeps_host_arrays and not on_device and not self.place.is_host:
            return CPU
        return self.place

    def _source_kind(self, origin: str) -> Framework | None:
        """The kind that an array was saved from, if its result is to be of that.

        Only `framework="saved"` imports a framework for it, and lets a peer choose.
        """
        framework = framework_of_origin(origin)
        if self._options.framework == "saved":
            return framework
        if self._options.from_peer or framework not in self.results.imported:
            return None
        if self._options.mmap and framework not in MAPPABLE:
            return None
        return framework

    def _with_float4(self, chosen: Chosen) -> Catalog:
        """The catalog in which each `F4` tensor has PyTorch's packed type, if its array has or can have that."""
        table = chosen.catalog.table
        packed = float4_rows(table)
        if not packed:
            return chosen.catalog
        given: dict[str, DType] = {}
        if self.out is not None:
            given = dict(zip(self.out.names, self.out.regions.dtypes, strict=True))
        elif self.like is not None:
            given = {name: form.dtype for name, form in zip(self.like.names, self.like.forms, strict=True)}
        makes_others = self.like is None and (self.out is None or self._options.allocates_rest)
        rows = []
        for name, row in zip(chosen.names, chosen.rows, strict=True):
            if row not in packed:
                continue
            if name in given:
                if given[name] is FLOAT4_X2:
                    rows.append(row)
            elif makes_others and self._gets_float4(table, row):
                rows.append(row)
        return as_float4(chosen.catalog, rows)

    def _gets_float4(self, table: Table, row: int) -> bool:
        (place,), (source,) = self._places_and_sources(table, [row])
        framework = self.results.choose(place, table.dtypes[row], source, table.names[row])
        if framework is TENSOR:  # it can hold any dtype, but NumPy and DLPack could not take this one from it
            return self.results.requested is None and source in (TORCH, TENSOR)
        return framework is TORCH and has_dtype(TORCH, FLOAT4_X2)

    def _revive(self, stored_type: str, keys: Sequence[Any], values: list[Any]) -> Any:
        state = dict(zip(keys, values, strict=True))
        place = self._place_for(on_device=state.get("on_device") is not False)
        return revivers[stored_type](state, place, self._options.from_peer)


def _without_unfit(sources: Side, targets: Side, rules: Rules, spare: Collection[str]) -> tuple[Side, Rules]:
    """Give the spare targets that no source fits a name which no source has, and which needs none."""
    assert sources.dtypes is not None
    assert targets.dtypes is not None
    forms = dict(zip(sources.names, zip(sources.shapes, sources.dtypes, strict=True), strict=True))
    names = list(targets.names)
    unfit = set()
    for row, name in enumerate(targets.names):
        if name in spare and forms.get(name) != (targets.shapes[row], targets.dtypes[row]):
            while names[row] in forms:
                names[row] += "\0"
            unfit.add(names[row])

    def needs_source(name: str) -> bool:
        return name not in unfit and (rules.needs_source is None or rules.needs_source(name))

    return targets._replace(names=names), rules._replace(needs_source=needs_source)


def _check_combination(options: ReadOptions) -> None:
    if options.out is not None and options.like is not None:
        raise ValueError("out is filled in place and like gives new arrays, so pass only one of them")
    if options.mmap and (options.out is not None or options.like is not None):
        raise refusal("out and like need a copy")
    if not isinstance(options.missing, str) or options.missing not in ("error", "keep"):
        raise ValueError(f"missing is {options.missing!r:.60}; it must be 'error' or 'keep'")


def _never(name: str) -> bool:
    return False
