"""NumPy arrays."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from asynctensor._devices.memory import address_of, addresses_of
from asynctensor._devices.place import CPU, Place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.plans.in_place import allocate_for
from asynctensor._engine.region import Region, Shape, host_places, region_of_array
from asynctensor._engine.regions import Regions, distinct, sizes_of
from asynctensor._interop.frameworks.base import FindMoved, Framework, Orders
from asynctensor._types import Array, Stream
from asynctensor.layout._dtypes import DType, from_numpy

_USUAL_FLAGS = 0x0001 | 0x0400  # NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_WRITEABLE
_ALIGNMENT = 16  # what NumPy gives its own arrays


class NumpyArrays(Framework):
    name = "numpy"
    can_place_results = True

    def describe(self, array: Array) -> Region:
        if type(array) is not np.ndarray and hasattr(array, "filled"):
            raise TypeError("a masked array would lose its mask; pass its .data and .mask, or .filled()")
        return region_of_array(array)

    def describe_all(self, arrays: list[Array]) -> tuple[Regions, Iterable[int]] | None:
        kinds = list(map(attrgetter("dtype"), arrays))
        if not {np.ndarray}.issuperset(map(type, arrays)) or not all(each.isnative for each in distinct(kinds)):
            return None
        try:
            dtypes = list(map({each: from_numpy(each) for each in distinct(kinds)}.__getitem__, kinds))
        except TypeError:
            return None
        addresses = addresses_of(arrays)
        shapes = list(map(attrgetter("shape"), arrays))
        sizes = list(map(attrgetter("nbytes"), arrays))
        flags = list(map(attrgetter("flags.num"), arrays))
        usual = {each for each in set(flags) if each & _USUAL_FLAGS == _USUAL_FLAGS}
        regions = Regions(host_places(addresses), addresses, shapes, dtypes, sizes, list(arrays))
        return regions, () if usual.issuperset(flags) else [row for row, each in enumerate(flags) if each not in usual]

    def find_moved(self, arrays: list[Array], regions: Regions) -> FindMoved:
        """Only `resize(refcheck=False)` does that."""

        def find() -> int | None:
            addresses = addresses_of(arrays)
            sizes = list(map(attrgetter("nbytes"), arrays))
            if addresses == regions.addresses and sizes == regions.sizes:
                return None
            pairs = zip(
                zip(addresses, sizes, strict=True), zip(regions.addresses, regions.sizes, strict=True), strict=True
            )
            return next(row for row, (now, before) in enumerate(pairs) if now != before)

        return find

    def lives_on(self, place: Place) -> bool:
        return place.is_host

    def check_dtype(self, dtype: DType) -> None:
        if dtype.kind == "V":  # the others are sure to exist, and asking could import ml_dtypes on a loop
            _ = dtype.numpy

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Stream) -> Region:
        if place is not CPU:
            region = allocate(place, shape, dtype, order)
            return Region(place, region.address, shape, region.strides, dtype, region.array())
        if order is None:
            array = np.empty(shape, dtype.numpy)
            return Region(CPU, address_of(array), shape, None, dtype, array)
        # `empty_like` is the one way to an array in any dim order that owns its memory.
        pattern = np.empty([min(shape[dim], 2) for dim in order], np.uint8).transpose(np.argsort(order))
        array = np.empty_like(pattern, dtype.numpy, shape=shape)
        return Region(CPU, address_of(array), shape, array.strides, dtype, array)

    def allocate_all(
        self, place: Place, shapes: list[Shape], dtypes: list[DType], orders: Orders, stream: Stream
    ) -> Regions:
        if orders or place is not CPU:
            return super().allocate_all(place, shapes, dtypes, orders, stream)
        kinds = {dtype: dtype.numpy for dtype in distinct(dtypes)}
        arrays: list[Array] = list(map(np.empty, shapes, map(kinds.__getitem__, dtypes)))
        return Regions([CPU] * len(arrays), addresses_of(arrays), shapes, dtypes, sizes_of(shapes, dtypes), arrays)

    def allocate_for_read(self, offset: int, shape: Shape, dtype: DType) -> Region:
        region = allocate_for(offset, shape, dtype, _ALIGNMENT)
        block: Any = region.owner
        region.owner = np.ndarray(shape, dtype.numpy, block, region.address - address_of(block))
        return region
