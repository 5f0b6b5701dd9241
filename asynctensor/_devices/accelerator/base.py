"""What is the same for all of PyTorch's devices: every copy is an operator on tensors that view its addresses."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

from asynctensor._devices.backend import Backend, Direction, EventHandle, RowNumbers, SamplePoints, StridedMemory
from asynctensor._devices.memory import MEMORY
from asynctensor._errors import DeviceError, LimitError, PlaceError
from asynctensor._trees.walk import flatten
from asynctensor._types import Array, Stream, Tree
from asynctensor.layout._dtypes import DTYPES
from asynctensor.layout._layout import extent

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDEST = max(_WORDS)


class TorchBackend(Backend):
    frameworks = ("torch",)
    survives_fork = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._module = getattr(torch, name)
        if getattr(self._module, "_is_in_bad_fork", bool)():
            raise PlaceError(self._fork_problem())
        if not hasattr(getattr(torch, "accelerator", None), "device_index"):
            raise PlaceError(f"the place {name!r} needs PyTorch 2.8 or later, and this is {torch.__version__}")

    @abstractmethod
    def _storage_at(self, device: int, address: int, nbytes: int) -> tuple[Any, int]:
        """A storage that holds these bytes of a device, and their offset in it."""

    @abstractmethod
    def _own(self, device: int, stream: Stream) -> Any:
        """PyTorch's object for a stream in any spelling. Raises `NotAStream`."""

    def device_count(self) -> int:
        return int(torch.accelerator.device_count())

    def allocate(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        with self.use_stream(device, stream):
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=torch.device(self.name, device))
        return self._address_of(tensor), tensor

    def free_memory(self, device: int) -> tuple[int, int] | None:
        """Without PyTorch's cache, which the next training step will need."""
        report = getattr(self._module, "mem_get_info", None) or getattr(torch.accelerator, "get_memory_info", None)
        with self._on_device(device), suppress(RuntimeError):  # the device's allocator keeps no count
            return report(device) if report else None
        return None

    def _on_device(self, device: int) -> AbstractContextManager[object]:
        """Going back to a device does not start it."""
        selection: AbstractContextManager[object] = torch.accelerator.device_index(device)
        return selection

    def _on_any_device(self) -> AbstractContextManager[object]:
        return self._on_device(self._device_to_pin_with())

    @contextmanager
    def use_stream(self, device: int, stream: Stream) -> Iterator[None]:
        # Not `with stream`, which keeps the earlier stream in an object that other threads share.
        with self._on_device(device):
            previous = torch.accelerator.current_stream(device)
            torch.accelerator.set_stream(self._own(device, stream))
            try:
                yield
            finally:
                torch.accelerator.set_stream(previous)

    def _check_stream(self, stream: Stream) -> None:
        self._own(self._device_to_pin_with(), stream)

    def share_arrays(self, device: int, tree: Tree, stream: Stream, users: Sequence[Stream]) -> None:
        with suppress(LimitError):  # a function may return anything, even what contains itself
            for tensor in flatten(tree, lambda node: isinstance(node, torch.Tensor), keep_types=True).leaves:
                if tensor.device == torch.device(self.name, device):
                    with suppress(NotImplementedError):  # a sparse tensor
                        for user in users:
                            tensor.record_stream(self._own(device, user))

    def record_event(self, device: int, stream: Stream) -> EventHandle:
        with self.use_stream(device, stream):
            if getattr(self._module, "is_current_stream_capturing", bool)():
                raise DeviceError(
                    f"the current stream of {self.name}:{device} is capturing a graph, which cannot hold a transfer"
                )
            return self._record(self._own(device, stream))

    def _record(self, stream: Any) -> EventHandle:
        return stream.record_event()

    def is_idle(self, device: int, stream: Stream) -> bool:
        with self.use_stream(device, stream), self._beside_captures():
            if getattr(self._module, "is_current_stream_capturing", bool)():
                return True
            with suppress(RuntimeError):  # not every device can be asked
                return bool(self._own(device, stream).query())
        return False

    def has_passed(self, device: int, event: EventHandle) -> bool:
        with self._on_device(device), self._beside_captures():
            return bool(event.query())

    def wait_event(self, device: int, stream: Stream, event: EventHandle) -> None:
        own = self._own(device, stream)
        with self._on_device(own.device_index):
            event.wait(own)

    def synchronize_event(self, device: int, event: EventHandle) -> None:
        with self._on_device(device):
            event.synchronize()

    def copy(self, device: int, stream: Stream, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        self.copy_many(device, stream, [(dst, src, nbytes)], direction)

    def copy_many(
        self, device: int, stream: Stream, rows: Sequence[tuple[int, int, int]], direction: Direction
    ) -> None:
        into, out_of = _sides(device, direction)
        with self.use_stream(device, stream):
            for dst, src, nbytes in rows:
                if nbytes:
                    source = self._view(out_of, src, (nbytes,), (1,), 1)
                    self._view(into, dst, (nbytes,), (1,), 1).copy_(source, non_blocking=True)

    def _gather_sample(self, device: int, stream: Stream, dst: int, points: SamplePoints) -> object:
        """One view for each array and one copy for all, since an operator costs as much for a few bytes as for many."""
        shape, views = (points.per_start, points.width), []
        with suppress(torch.OutOfMemoryError), self.use_stream(device, stream):
            empty = torch.empty(0, dtype=torch.uint8, device=torch.device(self.name, device))
            for start, step in zip(points.starts.tolist(), points.steps.tolist(), strict=True):
                storage, offset = self._storage_at(device, start, step * (points.per_start - 1) + points.width)
                views.append(empty.new_empty(0).set_(storage, offset, shape, (step, 1)))
            target = self._view(None, dst, (points.nbytes,), (1,), 1)
            target.copy_(torch.cat(views).view(-1), non_blocking=True)
            return None
        return super()._gather_sample(device, stream, dst, points)

    def gather_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        with suppress(torch.OutOfMemoryError), self.use_stream(device, stream):
            packed, table, numbers, pinned = self._rows(device, dst, src, rows, row_bytes)
            torch.index_select(table, 0, numbers, out=packed)
            return pinned
        return super().gather_rows(device, stream, dst, src, rows, row_bytes)

    def scatter_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        with suppress(torch.OutOfMemoryError), self.use_stream(device, stream):
            packed, table, numbers, pinned = self._rows(device, src, dst, rows, row_bytes)
            table.index_copy_(0, numbers, packed)
            return pinned
        return super().scatter_rows(device, stream, dst, src, rows, row_bytes)

    def _rows(self, device: int, packed: int, table: int, rows: RowNumbers, row_bytes: int) -> list[Array]:
        """Both sides of a gather or a scatter, and the row numbers on the device and on the host."""
        word = math.gcd(packed, table, row_bytes, _WIDEST)
        sides = [
            self._view(device, address, (count, row_bytes // word), (row_bytes, word), word)
            for address, count in ((packed, len(rows)), (table, int(rows.max()) + 1))
        ]
        numbers = torch.empty(len(rows), dtype=torch.int64, device="cpu", pin_memory=True)  # or the copy would block
        numbers.numpy()[:] = rows
        return [*sides, numbers.to(sides[0].device, non_blocking=True), numbers]

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        """Bits only: what a device can cast, and how it rounds, differs from one to the next."""
        return dst_dtype == src_dtype and dst_dtype in DTYPES

    def copy_strided(
        self,
        device: int,
        stream: Stream,
        dst: StridedMemory,
        src: StridedMemory,
        shape: tuple[int, ...],
        direction: Direction,
    ) -> None:
        word = min(dst.itemsize, _WIDEST)
        shape = (*shape, dst.itemsize // word)
        flips = [dim for dim, stride in enumerate(dst.strides) if (stride < 0) != (src.strides[dim] < 0)]
        with self.use_stream(device, stream):
            target, source = (
                self._view(where, side.address, shape, (*side.strides, word), word)
                for where, side in zip(_sides(device, direction), (dst, src), strict=True)
            )
            with suppress(torch.OutOfMemoryError):
                return _copy_on_device(target, source, flips)
            self._own(device, stream).synchronize()
            _copy_through_host(target, source, flips)
        return None

    def _view(
        self, device: int | None, address: int, shape: tuple[int, ...], strides: tuple[int, ...], word: int
    ) -> Array:
        """Memory of a device, or of the host for None. No tensor has negative strides, so those dims are reversed."""
        low, high = extent(shape, strides)
        start, nbytes, steps = address + low, high - low - 1 + word, [abs(each) // word for each in strides]
        if device is None:
            return torch.frombuffer(MEMORY[start : start + nbytes], dtype=_WORDS[word]).as_strided(shape, steps)
        storage, offset = self._storage_at(device, start, nbytes)
        return torch.empty(0, dtype=_WORDS[word], device=storage.device).set_(storage, offset // word, shape, steps)

    def torch_stream(self, device: int) -> Stream:
        return self.current_streams(device)[0]

    def use_torch_stream(self, device: int, stream: Stream) -> AbstractContextManager[object]:
        return self.use_stream(device, stream)

    def describe(self) -> str:
        return f"PyTorch {torch.__version__}"


def _sides(device: int, direction: Direction) -> tuple[int | None, int | None]:
    """Where the destination and the source are."""
    return None if direction == "download" else device, None if direction == "upload" else device


def _copy_on_device(target: Array, source: Array, flips: list[int]) -> None:
    """Only contiguous bytes cross the link. The temporaries are freed in the order of the current stream."""
    if source.is_cpu and (flips or not target.is_contiguous()):
        source = source.to(target.device, non_blocking=True)
    if flips:
        source = source.flip(flips)
    target.copy_(source.contiguous() if target.is_cpu else source, non_blocking=True)


def _copy_through_host(target: Array, source: Array, flips: list[int]) -> None:
    """For a full device: it needs no memory there, but blocks."""
    if not source.is_cpu:
        there, source = source, _on_host_like(source)
        for run, here in _runs(there, source):
            here.copy_(run)
    source = source.flip(flips)
    if target.is_cpu:
        target.copy_(source)
    else:
        for run, here in _runs(target, _on_host_like(target).copy_(source)):
            run.copy_(here)


def _order_of(tensor: Array) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _on_host_like(tensor: Array) -> Array:
    return torch.empty_permuted(tensor.shape, _order_of(tensor), dtype=tensor.dtype, device="cpu")


def _runs(there: Array, here: Array) -> Iterator[tuple[Array, Array]]:
    """The matching contiguous parts of a tensor on a device and of its `_on_host_like`."""
    order = _order_of(there)
    pairs = [(there.permute(order), here.permute(order))]
    while pairs:
        there, here = pairs.pop()
        if there.is_contiguous():
            yield there, here
        else:
            pairs += zip(there.unbind(), here.unbind(), strict=True)
