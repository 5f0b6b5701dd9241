"""A strided run of elements at an address, and the arithmetic that cuts it into boxes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, final

import numpy as np
import numpy.typing as npt

from asynctensor._devices.memory import address_of, array_at
from asynctensor._devices.pinned import has_pinned_memory, is_pinned
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor.layout._dtypes import DType, from_numpy
from asynctensor.layout._layout import dense_dim_order, extent, is_row_major, row_major_strides

# How the stored bytes differ from the values that they stand for.
SWAPPED, CONJ, NEG = 1, 2, 4

Shape = tuple[int, ...]

IN_FILE = Place("file", 0)


@final
class Region:
    """Holds `owner`, so the memory lives as long as this does. `strides` are in bytes, and None for C order.

    `address` counts within `place`: it is a pointer, or for `IN_FILE` an offset.
    """

    __slots__ = ("address", "dtype", "flags", "nbytes", "owner", "place", "readonly", "resolve", "shape", "strides")

    def __init__(
        self,
        place: Place,
        address: int,
        shape: Shape,
        strides: Shape | None,
        dtype: DType,
        owner: object = None,
        flags: int = 0,
        readonly: bool = False,
    ) -> None:
        self.place = place
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self.strides = None if strides is None or is_row_major(shape, strides, dtype.itemsize) else strides
        self.owner = owner
        self.flags = flags
        self.readonly = readonly
        # Set while the address (then 0) or the contents are still to come: it blocks, and gives the real region.
        self.resolve: Callable[[], Region] | None = None

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    @property
    def byte_strides(self) -> Shape:
        return row_major_strides(self.shape, self.dtype.itemsize) if self.strides is None else self.strides

    def bounds(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        if self.strides is None:
            return self.address, self.address + self.nbytes
        low, high = extent(self.shape, self.strides)
        return self.address + low, self.address + high - 1 + self.dtype.itemsize

    def identity(self) -> tuple[object, ...]:
        """Equal for two regions that are the same tensor."""
        return (
            (CPU if self.place.is_host else self.place),
            self.address,
            self.shape,
            self.strides,
            self.dtype,
            self.flags,
        )

    def viewed(self, address: int, shape: Shape, strides: Shape | None, place: Place | None = None) -> "Region":
        return Region(place or self.place, address, shape, strides, self.dtype, self.owner, self.flags, self.readonly)

    def array(self, dtype: np.dtype[Any] | None = None) -> npt.NDArray[Any]:
        """The stored elements of a region on the host. Its flags are not applied."""
        return array_at(
            self.address, self.shape, self.strides, self.dtype.numpy if dtype is None else dtype, self.owner
        )


@final
class Loan:
    """The owner of memory that a `Tensor` has borrowed from a framework which may still move it."""

    __slots__ = ("has_moved", "owner")

    def __init__(self, owner: object, has_moved: Callable[[], bool]) -> None:
        self.owner = owner
        self.has_moved = has_moved


def host_place(address: int) -> Place:
    return PINNED if is_pinned(address) else CPU


def host_places(addresses: list[int]) -> list[Place]:
    return list(map(host_place, addresses)) if has_pinned_memory() else [CPU] * len(addresses)


def region_of_array(array: npt.NDArray[Any]) -> Region:
    address = address_of(array)
    flags = array.flags
    dtype = array.dtype
    strides = None if flags.c_contiguous else array.strides
    swapped = 0 if dtype.isnative else SWAPPED
    if swapped and dtype.names and dtype != dtype.newbyteorder("=").newbyteorder():
        raise TypeError(f"the fields of {dtype} mix byte orders; pass .astype(array.dtype.newbyteorder('='))")
    return Region(
        host_place(address), address, array.shape, strides, from_numpy(dtype), array, swapped, not flags.writeable
    )


def is_bytewise(dst: Region, src: Region) -> bool:
    """Whether copying one to the other is copying one run of bytes."""
    return dst.strides is None and src.strides is None and dst.dtype is src.dtype and dst.flags == src.flags


def dense_order(region: Region) -> Shape | None:
    """The dims, outermost first, of a region that is a permutation of C order and not C order itself."""
    if region.strides is None:
        return None
    return dense_dim_order(region.shape, region.strides, region.dtype.itemsize)


def permuted(region: Region, order: Shape) -> Region:
    """A view whose dims are the region's, in this order."""
    strides = region.byte_strides
    return region.viewed(
        region.address, tuple(region.shape[dim] for dim in order), tuple(strides[dim] for dim in order)
    )


def align(lead: Region, other: Region) -> tuple[Region, Region]:
    """Reorder, flip and merge the dims of both alike, so that C order walks `lead` by rising address."""
    if lead.strides is None and other.strides is None:
        return lead, other
    lead_address = lead.address
    other_address = other.address
    dims = []
    for size, ours, theirs in zip(lead.shape, lead.byte_strides, other.byte_strides, strict=True):
        if ours < 0:
            lead_address = lead_address + (size - 1) * ours
            other_address = other_address + (size - 1) * theirs
            ours = -ours
            theirs = -theirs
        if size != 1:
            dims.append((size, ours, theirs))
    merged: list[tuple[int, int, int]] = []
    for size, ours, theirs in sorted(dims, key=lambda dim: -dim[1]):
        if merged and merged[-1][1:] == (size * ours, size * theirs):
            size *= merged.pop()[0]
        merged.append((size, ours, theirs))
    shape, lead_strides, other_strides = (tuple(dim[field] for dim in merged) for field in range(3))
    return lead.viewed(lead_address, shape, lead_strides), other.viewed(other_address, shape, other_strides)


def boxes(first: Region, second: Region, start: int, stop: int) -> Iterator[tuple[Region, Region]]:
    """Cut the elements from `start` to `stop`, counted in C order, out of both regions as a few boxes."""
    if first.strides is None and second.strides is None:
        a, b = (
            each.viewed(each.address + start * each.dtype.itemsize, (stop - start,), None) for each in (first, second)
        )
        yield a, b
        return
    sides = [(each, each.byte_strides) for each in (first, second)]
    for corner, shape in index_boxes(first.shape, start, stop):
        a, b = (
            each.viewed(each.address + sum(map(int.__mul__, corner, strides)), shape, strides[len(corner) - 1 :])
            for each, strides in sides
        )
        yield a, b


def index_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Each is the leading indices of a box's first element, and its shape from the last of those dims on."""
    units = row_major_strides(shape)
    while start < stop:
        dim = next(dim for dim, unit in enumerate(units) if start % unit == 0 and unit <= stop - start)
        corner = tuple(start // units[each] % shape[each] for each in range(dim + 1))
        count = min(shape[dim] - corner[dim], (stop - start) // units[dim])
        yield corner, (count, *shape[dim + 1 :])
        start += count * units[dim]


def offsets_of(shape: Shape, strides: Shape, start: int, stop: int) -> npt.NDArray[np.int64]:
    """The byte offsets of the elements from `start` to `stop`, counted in C order."""
    remaining = np.arange(start, stop, dtype=np.int64)
    offsets = np.zeros_like(remaining)
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        remaining, index = np.divmod(remaining, size)
        offsets += index * stride
    return offsets
