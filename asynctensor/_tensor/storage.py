"""`Storage`: the bytes that a tensor and its views share, wherever they are at the moment.

A storage is in one of four states. It is *uninitialized* until its first use allocates zeros, and then *present*.
`offload` makes it *offloaded*, and `reset_data` gives a tensor a new storage that is *reset*. The state changes at
the call, not when the transfer ends, so that later calls see the order in which they were made. While an offload runs,
`_departure` is set and the memory stays, in case it fails. While a reload runs, `_arrival` is set, and a transfer that
needs the bytes gets a region whose `resolve` waits for them.

A storage never frees memory. It drops its own reference, and each transfer holds another in its regions.
"""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, final

import numpy as np

from asynctensor._devices.channels import Event
from asynctensor._devices.place import CPU, Place
from asynctensor._engine import ordering
from asynctensor._engine.allocate import allocate
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.launch import launch, reading, writing
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import CONJ, NEG, SWAPPED, Loan, Region
from asynctensor._engine.regions import Regions
from asynctensor._engine.sources.arrays import Arrays
from asynctensor._engine.sources.base import Sources
from asynctensor._engine.sources.choice import take_sources
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import AsyncTensorError, TransferCancelled
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.transfer import Transfer
from asynctensor._tensor.copying import resolved, run_copy, settled
from asynctensor._tensor.zeros import Clearing, allocate_zeros
from asynctensor.layout._dtypes import UINT8
from asynctensor.layout._layout import Layout, default_strides

if TYPE_CHECKING:
    from asynctensor._tensor.offload_file import OffloadFile

State = Literal["present", "uninitialized", "offloaded", "reset"]

_FLAG_NAMES = {SWAPPED: "is big-endian", CONJ: "is lazily conjugated", NEG: "is lazily negated"}
_UNTIL_OFFLOADED = "wait for the offload before changing the array whose memory the tensor shares"

# Who last offloaded to each path, so that one tensor does not overwrite the only copy of another.
_by_path: weakref.WeakValueDictionary[str, Storage] = weakref.WeakValueDictionary()
_by_path_lock = threading.Lock()


class _Arrival:
    """Memory that a job is filling. Later transfers may queue on it, and fail if the job does."""

    def __init__(self, job: Job[None], streams: CallerStreams, memory: Region | None = None) -> None:
        self.job = job
        self.streams = streams
        self.memory = memory  # for a reload, allocated by the job or by the first caller who needs the address
        self.events: list[Event] = []
        self.is_complete = False


@final
class Storage:
    """The bytes behind a tensor and its views. ``Tensor.storage`` gives it.

    Example:
        >>> t = at.empty((4, 6), "float32")
        >>> t[0].storage.nbytes
        96
    """

    # The members with underscores are shared with `Tensor`, which drives a storage. Users have no need of them.

    # The usual values are the class's, since a load may make 100,000 storages.
    _readonly = False
    _lender: str | None = None  # the framework whose memory this is, or None for ours
    _mapped_path: str | None = None
    _whole: Storage | None = None  # of which this is a window, from byte `_start`
    _start = 0
    _has_windows = False
    _absence: str | None = None  # why there are no bytes, where zeros would be wrong
    _clearing: Clearing | None = None
    _file: OffloadFile | None = None  # set while it has the only whole copy
    _departure: tuple[Job[None], OffloadFile] | None = None  # the running offload, unless a reload came after it
    _arrival: _Arrival | None = None

    def __init__(self, place: Place, nbytes: int, memory: Region | None = None) -> None:
        self._place = place
        self._nbytes = nbytes
        self._memory = memory  # flat bytes
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        """The size of the whole storage in bytes, of which a view may use only a part."""
        return self._nbytes

    @property
    def is_from_numpy(self) -> bool:
        """Whether the memory is a NumPy array's."""
        return self._root._lender == "numpy"

    @property
    def is_sub_data(self) -> bool:
        """Whether this is a window onto a larger buffer, as ``flatten`` makes."""
        return self._whole is not None

    @property
    def has_sub_data(self) -> bool:
        """Whether this is a buffer with such windows."""
        return self._has_windows

    @property
    def is_persistent(self) -> bool:
        """Whether a file holds the bytes: they are offloaded, or are a ``numpy.memmap``'s."""
        return self.file_path is not None

    @property
    def file_path(self) -> str | None:
        root = self._root
        file = root._file
        return root._mapped_path if file is None else file.path

    def __repr__(self) -> str:
        return f"<Storage of {self._nbytes} bytes on {self._place}, {self._state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Storage cannot be pickled or copied; its Tensor can")

    @property
    def _root(self) -> Storage:
        return self._whole or self

    @property
    def _state(self) -> State:
        """As the calls so far have ordered it, whether or not their transfers have ended."""
        root = self._root
        with root._lock:
            if root._departure is not None or (root._file is not None and root._arrival is None):
                return "offloaded"
            if root._memory is not None or root._arrival is not None:
                return "present"
            return "uninitialized" if root._absence is None else "reset"

    def _window(self, start: int, nbytes: int) -> Storage:
        window = Storage(self._place, nbytes)
        window._whole, window._start = self._root, self._start + start
        self._root._has_windows = True
        return window

    def _check_usable(self) -> None:
        root = self._root
        with root._lock:
            state = root._state
            if state == "offloaded":
                path = root._departure[1].path if root._departure else root.file_path
                raise ValueError(f"the tensor is offloaded to {path}; reload() brings it back")
            if state == "reset":
                raise ValueError(f"the tensor has no data: {root._absence}; set_data or share_data gives it some")

    def _bytes(self) -> Region:
        """All the bytes, allocated as zeros at the first call. While they are arriving, `resolve` is set."""
        if self._whole is not None:
            return _part_of(self._whole._bytes(), self._start, self._nbytes)
        with self._lock:
            if self._memory is None or self._departure is not None:
                self._check_usable()
                if self._arrival is not None:
                    pending = _part_of(self._allocate_for(self._arrival), 0, self._nbytes)
                    pending.resolve = partial(_arrived, self._arrival, _part_of(pending, 0, self._nbytes))
                    return pending
                self._memory, self._clearing = allocate_zeros(self._place, self._nbytes)
            if self._clearing is not None:
                self._clearing.order_caller_after()
            if type(self._memory.owner) is Loan and self._memory.owner.has_moved():
                raise ValueError(
                    "the array whose memory this tensor shared has moved to other memory, as share_memory_() and "
                    "resize_() make it; call as_tensor on that array again"
                )
            return self._memory

    def _bytes_to_read(self) -> Region:
        """As `_bytes`, but offloaded ones are read into spare host memory, and stay offloaded. It may block."""
        if self._whole is not None:
            return _part_of(self._whole._bytes_to_read(), self._start, self._nbytes)
        while True:
            with self._lock:
                departure, file = self._departure, self._file
                if self._state != "offloaded":
                    return self._bytes()
                if departure is None and file is not None:
                    spare = allocate(CPU, (self._nbytes,), UINT8)
                    job = Job[None](f"the read of {file.path}", kind="read", total_bytes=self._nbytes)
                    read = launch(job, partial(_read_into, file, spare), path=reading(file.location))
                    break
            if departure is not None:
                _wait_for(departure[0])
        read.result()
        return spare

    # Growing

    def _grown(self, nbytes: int, start: int, kept_bytes: int) -> Storage:
        """A new storage that begins with `kept_bytes` of this one from `start`, and goes on with zeros."""
        grown = Storage(self._place, nbytes)
        if self._state == "reset":
            grown._absence = self._root._absence
        elif self._state != "uninitialized" and kept_bytes:
            source, memory = _part_of(self._bytes(), start, kept_bytes), grown._bytes()
            with Job[None]("the copy into a resized tensor", kind="copy") as job:
                arrival = _Arrival(job, CallerStreams(), memory)
                grown._memory, grown._arrival, grown._absence = None, arrival, "the copy after its resize failed"
                job.on_end(partial(grown._end_arrival, arrival))
                target = _part_of(memory, 0, kept_bytes)
                run_copy(job, target, source, claimed=memory, succeeded=partial(grown._complete, arrival))
        return grown

    # Offloading

    def _offload(self, file: OffloadFile) -> Transfer[None]:
        with _by_path_lock, self._lock:
            if self._state == "offloaded":
                if not (file.is_temporary or self._relies_on(file.key)):
                    raise ValueError(f"the tensor is offloaded already, and not to {file.path}; reload() it first")
                if self._departure is None:
                    return _finished("an offload", "offload")
                return Transfer(self._departure[0])
            self._check_path_is_free(file)
            memory = self._bytes()
            with Job[None](f"the offload to {file.path}", kind="offload", total_bytes=self._nbytes) as job:
                job.on_end(partial(self._end_departure, job))
                self._departure, _by_path[file.key] = (job, file), self
                streams = CallerStreams(self._place)
                events = streams.events()
                sources = take_sources(Arrays(Regions.of([memory]), streams), _UNTIL_OFFLOADED, stay_on_device=False)
                return launch(
                    job,
                    partial(self._write_out, file, sources),
                    reads=sources,
                    writes=Footprint.of(memory),  # so it waits for earlier readers too, who would keep the memory
                    path=writing(file.location),
                    events=events,
                    places=[self._place],
                    outlives_main=not file.is_temporary,
                )

    def _relies_on(self, key: str) -> bool:
        departure = self._departure
        return any(file is not None and file.key == key for file in (departure and departure[1], self._file))

    def _check_path_is_free(self, file: OffloadFile) -> None:
        other = _by_path.get(file.key)
        if other is not None and other is not self and other._relies_on(file.key):
            raise ValueError(f"{file.path} holds the only copy of another offloaded tensor; choose another path")

    async def _write_out(self, file: OffloadFile, sources: Sources, pipeline: Pipeline) -> None:
        try:
            await file.write(pipeline, sources.regions[0], partial(sources.verify, pipeline))
            with self._lock:
                if self._departure is not None and self._departure[0] is pipeline.job:
                    self._file, self._departure = file, None
                    self._memory = self._clearing = self._lender = self._mapped_path = None
                    return
        except Exception:
            await file.discard()
            raise
        await file.discard()

    def _end_departure(self, job: Job[None]) -> None:
        with self._lock:
            if self._departure is not None and self._departure[0] is job:  # it failed, so the memory stays
                self._departure = None

    # Reloading

    def _reload(self) -> Transfer[None]:
        with self._lock:
            departure, self._departure = self._departure, None
            if departure is not None and self._state == "present":
                # The memory is still here. Keeping it spares the read, and a second allocation beside it.
                with Job[None]("a reload", kind="reload") as job:
                    job.run_after(departure[0], departure[0].outcome)
                    job.start(partial(_until_resolved, self._bytes()))
                return Transfer(job)
            if self._arrival is not None:
                return Transfer(self._arrival.job, wait_cancels=self._file is not None)
            if self._file is None:
                self._check_usable()
                return _finished("a reload", "reload")
            with Job[None](f"the reload of {self._file.path}", kind="reload", total_bytes=self._nbytes) as job:
                arrival = _Arrival(job, CallerStreams(self._place))
                job.on_end(partial(self._end_arrival, arrival))
                self._arrival, work = arrival, partial(self._read_in, arrival, self._file)
                return launch(job, work, path=reading(self._file.location), places=[self._place])

    def _allocate_for(self, arrival: _Arrival) -> Region:
        with self._lock:
            if arrival.memory is None:
                memory = allocate(self._place, (self._nbytes,), UINT8, None, arrival.streams.first(self._place))
                arrival.events = arrival.streams.events()
                memory.readonly, arrival.memory = self._readonly, memory
                ordering.claim_results(arrival.job, Footprint.of(memory))
            return arrival.memory

    async def _read_in(self, arrival: _Arrival, file: OffloadFile, pipeline: Pipeline) -> None:
        def target() -> Region:
            memory = self._allocate_for(arrival)
            pipeline.events += arrival.events
            return memory

        await file.read(pipeline, target)
        self._complete(arrival)
        await file.discard()

    def _complete(self, arrival: _Arrival) -> None:
        with self._lock:
            self._memory, arrival.is_complete = arrival.memory, True
            self._file = self._arrival = self._absence = None

    def _end_arrival(self, arrival: _Arrival) -> None:
        with self._lock:
            if self._arrival is arrival:  # it failed, so the bytes are as absent as before
                self._arrival = None
            arrival.memory = None


def storage_and_layout(region: Region, lender: str | None = None) -> tuple[Storage, Layout]:
    """For memory that exists already, from its lowest element to its highest. `lender` names its framework."""
    if region.flags:
        trait = " and ".join(name for flag, name in _FLAG_NAMES.items() if region.flags & flag)
        raise ValueError(f"the array {trait}, so a Tensor cannot share its memory; tensor_copy gives a plain one")
    shape, itemsize = region.shape, region.dtype.itemsize
    low, high = region.bounds()
    if region.strides is None:
        layout = Layout(shape, default_strides(shape))
    elif any(stride % itemsize for size, stride in zip(shape, region.strides, strict=True) if size > 1):
        raise ValueError(
            f"strides of {region.strides} bytes are not whole elements of {itemsize} bytes, so a Tensor cannot "
            "share this memory; tensor_copy gives a plain array"
        )
    else:
        layout = Layout(shape, tuple(each // itemsize for each in region.strides), (region.address - low) // itemsize)
    memory = Region(region.place, low, (high - low,), None, UINT8, region.owner, readonly=region.readonly)
    storage = Storage(region.place, high - low, memory)
    if lender is not None:
        storage._lender, storage._readonly, storage._mapped_path = lender, region.readonly, _mapped_path(region.owner)
    return storage, layout


def _mapped_path(array: object) -> str | None:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            return None if array.mode == "c" else str(array.filename)  # copy-on-write never reaches the file
        array = array.base
    return None


def _part_of(memory: Region, start: int, nbytes: int) -> Region:
    return derived(memory, memory.viewed(memory.address + start, (nbytes,), None))


def derived(memory: Region, part: Region) -> Region:
    """`part`, which lies in `memory`, made to wait for the same contents."""
    if memory.resolve is not None:
        ready = part.viewed(part.address, part.shape, part.strides)  # not `part` itself, which would be a cycle
        part.resolve = partial(_after, memory, ready)
    return part


def _after(memory: Region, ready: Region) -> Region:
    settled(memory)
    return ready


def _arrived(arrival: _Arrival, memory: Region) -> Region:
    _wait_for(arrival.job)
    if arrival.is_complete:
        return memory
    try:
        arrival.job.collect()
    except TransferCancelled as error:
        raise AsyncTensorError(f"the tensor's data never arrived: {error}") from None
    raise AsyncTensorError(f"the tensor's data never arrived: {arrival.job.label} was cancelled")


def _wait_for(job: Job[Any]) -> None:
    if not job.outcome.done():
        job.check_wait_can_end()
        blocks_until(job.outcome)


async def _read_into(file: OffloadFile, target: Region, pipeline: Pipeline) -> None:
    await file.read(pipeline, lambda: target)


async def _until_resolved(memory: Region) -> None:
    await resolved(memory)


def _finished(label: str, kind: str) -> Transfer[None]:
    job = Job[None](label, kind=kind)
    job.end()
    return Transfer(job)
