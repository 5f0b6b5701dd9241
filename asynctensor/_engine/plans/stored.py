"""Tensors that lie strided in a file. Such a tensor is a region whose address is its offset in the file."""

from collections.abc import Iterator

from asynctensor._engine.region import Region, align, offsets_of


def in_file_order(stored: Region, target: Region) -> Iterator[tuple[Region, Region]]:
    """Views of both in which C order never steps backwards in the file, so a range of bytes is a range of elements."""
    stored, target = align(stored, target)
    shape = stored.shape
    strides = stored.byte_strides
    reach = 0
    for dim in reversed(range(len(shape))):
        if 0 < strides[dim] < reach:  # windows that overlap or interleave: take the shortest dim involved apart
            cut = min((each for each in range(dim, len(shape)) if strides[each]), key=shape.__getitem__)
            for index in range(shape[cut]):
                yield from in_file_order(_select(stored, cut, index), _select(target, cut, index))
            return
        reach += (shape[dim] - 1) * strides[dim]
    yield stored, target


def _select(region: Region, dim: int, index: int) -> Region:
    shape = region.shape
    strides = region.byte_strides
    address = region.address + index * strides[dim]
    return region.viewed(address, shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :])


def elements_before(stored: Region, offset: int) -> int:
    """How many elements of a region in file order start before `offset`."""
    last = offset - 1 - stored.address
    if last < 0:
        return 0
    if stored.strides is None:
        return min(stored.size, last // stored.dtype.itemsize + 1)
    count = 0
    for size, stride in zip(stored.shape, stored.strides, strict=True):
        index = min(size - 1, last // stride) if stride else size - 1
        count = count * size + index
        last = last - index * stride
    return count + 1


def offset_of(stored: Region, element: int) -> int:
    offset = stored.address
    for size, stride in zip(reversed(stored.shape), reversed(stored.byte_strides), strict=True):
        element, index = divmod(element, size)
        offset += index * stride
    return offset


def ranges_of(stored: Region, start: int, stop: int, smallest_gap: float) -> list[tuple[int, int]]:
    """The ranges of the file that hold these elements, leaving out only gaps worth skipping."""
    shape = stored.shape
    strides = stored.byte_strides
    first, last = offset_of(stored, start), offset_of(stored, stop - 1) + stored.dtype.itemsize
    outer = len(shape)
    run_bytes = stored.dtype.itemsize
    run_elements = 1
    while outer and strides[outer - 1] - run_bytes < smallest_gap:
        outer -= 1
        run_bytes += (shape[outer] - 1) * strides[outer]
        run_elements *= shape[outer]
    runs = offsets_of(shape[:outer], strides[:outer], start // run_elements, (stop - 1) // run_elements + 1)
    return [(max(first, run), min(last, run + run_bytes)) for run in (runs + stored.address).tolist()]
