"""The one allocator of new arrays for the caller: which kind, which dtype, and on which stream.

A result is of the kind that the caller named. Otherwise it is of its source's kind, if that can live on the place and
has the dtype, and failing that of the place's own: NumPy on the host, and on a device PyTorch if the program has
imported it. For an array from a file, the source's kind is the one that it was saved from.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext

from asynctensor._devices.channels import Event
from asynctensor._devices.place import CPU, Place
from asynctensor._engine.plans.in_place import LARGE_BYTES
from asynctensor._engine.region import Shape
from asynctensor._engine.regions import Regions, distinct
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import MismatchError
from asynctensor._interop.capture import Captured, alike, follow, label
from asynctensor._interop.frameworks.base import Framework, Orders
from asynctensor._interop.frameworks.registry import (
    CUPY,
    JAX,
    TORCH,
    first_that_serves,
    imported_frameworks,
    native_frameworks,
    requested_framework,
)
from asynctensor._runtime.modes import callers_x64
from asynctensor._trees.parts import composite_of_slots
from asynctensor._types import Array, DTypeLike
from asynctensor.layout._dtypes import DType, as_dtype, cast_problem
from asynctensor.layout._lod import Lod


def cast_dtype(dtype: DTypeLike) -> DType | None:
    """The caller's `dtype=`, checked."""
    wanted = None if dtype is None else as_dtype(dtype)
    if wanted is not None and wanted.kind != "f":
        raise ValueError(f"dtype casts only floating-point arrays, so it cannot be {wanted.name}")
    return wanted


def after_cast(dtype: DType, wanted: DType | None) -> DType:
    if wanted is None or dtype.kind != "f":
        return dtype
    if problem := cast_problem(dtype, wanted):
        raise MismatchError(f"an array {problem}")
    return wanted


def all_after_cast(dtypes: list[DType], wanted: DType | None, parts: Collection[int] = ()) -> list[DType]:
    """A new column, in which the rows that are `parts` of a composite array stay as they are.

    A quantized tensor whose codes or scales were cast would be another one.
    """
    if wanted is None:
        return list(dtypes)
    if parts:
        return [dtype if row in parts else after_cast(dtype, wanted) for row, dtype in enumerate(dtypes)]
    cast = {dtype: after_cast(dtype, wanted) for dtype in set(dtypes)}
    return list(map(cast.__getitem__, dtypes))


def captured_after_cast(captured: Captured, wanted: DType | None) -> list[DType]:
    if wanted is None:
        return list(captured.regions.dtypes)
    return all_after_cast(captured.regions.dtypes, wanted, composite_of_slots(captured.skeleton))


def finish_all(frameworks: list[Framework], regions: Regions, lods: list[Lod | None]) -> list[Array]:
    arrays = []
    for rows in alike(frameworks):
        own = regions if rows.stop - rows.start == len(frameworks) else regions.take(range(rows.start, rows.stop))
        arrays += frameworks[rows.start].finish_all(own, lods[rows])
    return arrays


class Results:
    """Made on the caller's thread; `allocate_all` runs on one of ours. `placed` makes the JAX arrays, if given."""

    def __init__(
        self, place: Place | None, framework: str | None, streams: CallerStreams, placed: Framework | None = None
    ) -> None:
        self._name = framework
        self._placed = placed
        self._x64 = callers_x64()
        self.requested = requested_framework(framework, place)
        self._streams = streams
        self._chosen: dict[tuple[int, DType, Framework | None], Framework] = {}
        self._used: set[tuple[Place, str]] = set()
        self.imported = imported_frameworks()  # at the call, so that a later import cannot race with the job

    def expect_any(self, place: Place) -> None:
        """Prepare for results whose kind only a file will tell, by following the streams of each that may be chosen.

        A framework that is not yet imported is on its default stream.
        """
        if place.is_host:
            return
        if self.requested is not None:
            candidates = [self.requested]
        else:
            candidates = native_frameworks(place, self.imported)
            candidates += [each for each in (TORCH, CUPY) if each in self.imported]
            if JAX in self.imported:  # asking whether it lives there would start its runtime
                follow(self._streams, place, JAX)
        for framework in candidates:
            if framework.lives_on(place):
                follow(self._streams, place, framework)

    def choose(self, place: Place, dtype: DType, source: Framework | None, name: str) -> Framework:
        key = (id(place), dtype, source)
        framework = self._chosen.get(key)
        if framework is None:
            with self._x64() if JAX in (self.requested, source) else nullcontext():
                framework = requested_framework(self._name, place)
                if framework is None:
                    framework = first_that_serves([source, *native_frameworks(place, self.imported)], place, dtype)
                if framework is JAX and self._placed is not None:
                    framework = self._placed
                try:
                    framework.check_dtype(dtype)
                except TypeError as error:
                    raise TypeError(f"{label(name)} cannot be made: {error}") from None
            follow(self._streams, place, framework)
            self._used.add((place, framework.name))
            self._chosen[key] = framework
        return framework

    def choose_all(
        self, places: list[Place], dtypes: list[DType], sources: Sequence[Framework | None], names: Sequence[str]
    ) -> list[Framework]:
        chosen: list[Framework] = []
        for rows in alike(places, dtypes, sources):
            row = rows.start
            chosen += [self.choose(places[row], dtypes[row], sources[row], names[row])] * (rows.stop - row)
        return chosen

    def allocate_all(
        self,
        frameworks: list[Framework],
        places: list[Place],
        shapes: list[Shape],
        dtypes: list[DType],
        orders: Orders,
        file_offsets: Sequence[int] | None = None,
    ) -> Regions:
        """With `file_offsets`, large host arrays are placed so that direct reads from there can land in them."""
        regions = Regions()
        for rows in alike(frameworks, places):
            framework = frameworks[rows.start]
            place = places[rows.start]
            own_shapes = shapes[rows]
            own_dtypes = dtypes[rows]
            own_orders = {}
            if orders:
                own_orders = {row - rows.start: orders[row] for row in range(rows.start, rows.stop) if row in orders}
            placed = {}
            if file_offsets is not None and place is CPU and framework.can_place_results:
                for at in _large_rows(own_shapes, own_dtypes) - own_orders.keys():
                    placed[at] = framework.allocate_for_read(
                        file_offsets[rows.start + at], own_shapes[at], own_dtypes[at]
                    )
                    own_shapes[at] = (0,)  # it only holds the row's place among those that are allocated together
            stream = self._streams.first(place, framework.name)
            allocated = framework.allocate_all(place, own_shapes, own_dtypes, own_orders, stream)
            for at, region in placed.items():
                allocated[at] = region
            regions = regions.joined(allocated)
        return regions

    def events(self) -> list[Event]:
        """To record after allocating, and to wait for before writing."""
        return self._streams.events(self._used)


def _large_rows(shapes: list[Shape], dtypes: list[DType]) -> set[int]:
    widest = max(dtype.itemsize for dtype in distinct(dtypes))
    large = {shape for shape in set(shapes) if math.prod(shape) * widest >= LARGE_BYTES}
    if not large:
        return set()
    rows = (row for row, shape in enumerate(shapes) if shape in large)
    return {row for row in rows if math.prod(shapes[row]) * dtypes[row].itemsize >= LARGE_BYTES}
