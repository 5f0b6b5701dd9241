"""`offload_activations`: autograd's saved tensors wait for the backward pass in pinned memory.

Autograd holds a `_Saved` for each tensor that it saves. Those that view the same bytes share an `_Activation`, which is
what moves. Nothing else holds either for long, so a graph that is dropped takes its memory along.

A copy holds its device memory until the device has made it. So the thread that queues the work must wait whenever it
is too far ahead of the device, in both passes. It never waits for the values themselves: streams do that.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, NamedTuple

import torch

from asynctensor._copy import copy_at_once
from asynctensor._errors import SourceChanged
from asynctensor._runtime.arguments import byte_count
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import blocks_until
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.transfer import Transfer, job_of, result_on_stream
from asynctensor.integrations.torch._staying import Staying, base_of
from asynctensor.integrations.torch._views import View, bytes_at, span_of

_IN_FLIGHT_BYTES = 512 * MIB  # a few of a large model's activations
_MIN_BYTES = MIB  # a smaller copy takes less time than starting it
_MOST_AHEAD = 64  # saved tensors that the backward pass looks at; arbitrary
_NO_BACKWARD_PASS = -1


def offload_activations(
    *, in_flight_bytes: int | str | None = None, min_bytes: int | str | None = None
) -> AbstractContextManager[None]:
    """Keep the tensors that autograd saves within a ``with`` block in pinned memory, until the backward pass.

    They leave beside the forward pass, and the backward pass fetches them ahead of their use. It may run after the
    block, several times, or never. Parameters, buffers, their views and tensor subclasses stay where they are. The
    result may be entered again for each step.

    Args:
        in_flight_bytes: The most device memory that waits to be copied out, and how far the backward pass fetches
            ahead. The default is 512 MiB.
        min_bytes: Smaller tensors stay on the device. The default is 1 MiB.

    Raises:
        TypeError: A size is neither a whole number nor text.
        ValueError: A size is negative, or is not spelled like ``"64MB"``.

    Example:
        >>> with offload_activations():
        ...     loss = model(batch)
        >>> loss.backward()
    """
    if in_flight_bytes is None:
        in_flight_bytes = _IN_FLIGHT_BYTES
    if min_bytes is None:
        min_bytes = _MIN_BYTES
    in_flight_bytes = byte_count("in_flight_bytes", in_flight_bytes, least=0)
    min_bytes = byte_count("min_bytes", min_bytes, least=0)
    return _Offloader(in_flight_bytes, min_bytes)


class _Operator(NamedTuple):
    thread: int
    number: int  # autograd counts the nodes that each thread makes


def _running_operator() -> _Operator:
    return _Operator(threading.get_ident(), torch._C._autograd._get_sequence_nr())


class _Activation:
    """Some bytes of a storage on a device. They stay there until `leave` has copied them to the host."""

    def __init__(self, tensor: torch.Tensor, span: range) -> None:
        self.span = span
        self.base = weakref.ref(base_of(tensor))
        self.left: Future[None] = Future()  # also if it could not
        self._device = tensor.device
        self._original: torch.Tensor | None = bytes_at(tensor, span)  # until it has left
        self._fetched: torch.Tensor | None = None
        self._arriving: Transfer[Any] | None = None
        self._stream = torch.accelerator.current_stream(tensor.device)

    def leave(self) -> int:
        """Start the copy, behind the stream that was current at the saving. Gives the device memory that it holds."""
        original = self._original
        assert original is not None
        self._on_host = torch.empty(len(self.span), dtype=torch.uint8, device="cpu", pin_memory=True)
        with self._stream:
            self._leaving = job_of(copy_at_once(original, self._on_host))
        self._leaving.outcome.add_callback(self._let_go)
        return int(original.untyped_storage().nbytes())

    def _let_go(self) -> None:
        """On the copy's thread. After a failure the bytes stay on the device, as they would without hooks."""
        error = self._leaving.outcome.error
        if error is None:
            self._original = None
        elif isinstance(error, SourceChanged):  # if that matters, the version counter tells the backward pass
            self._leaving.mark_collected()
        self.left.set()

    @property
    def is_fetched(self) -> bool:
        return self._fetched is not None

    def fetch(self) -> Future[None] | None:
        """Start to bring it back, and give the end of that copy. What has not left yet needs none."""
        self._fetched = self._original
        if self._fetched is not None:
            return None
        # Allocated here, since a copy waits for all that the stream was given before its memory was allocated.
        fetched = torch.empty(len(self.span), dtype=torch.uint8, device=self._device)
        self._arriving = copy_at_once(self._on_host, fetched, is_private=True)
        self._fetched = fetched
        arrived: Future[None] = Future()  # not the outcome, which holds the memory
        job_of(self._arriving).outcome.add_callback(arrived.set)
        return arrived

    def on_current_stream(self) -> torch.Tensor:
        assert self._fetched is not None
        if self._arriving is not None:
            result_on_stream(self._arriving)
        _use_on_current_stream(self._fetched)
        return self._fetched

    def drop_fetched(self) -> None:
        self._fetched = None
        self._arriving = None


class _Saved:
    """What autograd keeps in place of a tensor. Under hooks it does not look at version counters, so this does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output would hold its own graph. A leaf is kept itself, as sharding libraries assign to its `data`.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self._version = tensor._version

    def check_unchanged(self) -> None:
        if self.tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor was saved at version {self._version}, and is now at version "
                f"{self.tensor._version}; torch.autograd.set_detect_anomaly(True) shows which operation saved it"
            )


class _Offloaded(_Saved):
    """Its `tensor` is empty, and serves to share the original's version counter."""

    def __init__(self, tensor: torch.Tensor, activation: _Activation, position: int) -> None:
        super().__init__(_with_data(tensor, tensor.new_empty(0)))
        self.view = View.of(tensor)
        self.activation = activation
        self.position = position
        self.unpacked_in = _NO_BACKWARD_PASS


class _Offloader(ContextDecorator, AbstractContextManager[None]):
    """`pack` runs on the thread of the forward pass, and `unpack` on autograd's, of which each device has one."""

    def __init__(self, in_flight_bytes: int, min_bytes: int) -> None:
        self._limit = in_flight_bytes
        self._staying = Staying(min_bytes)
        self._lock = threading.RLock()
        self._positions = itertools.count()
        self._saved: weakref.WeakValueDictionary[int, _Offloaded] = weakref.WeakValueDictionary()  # by position
        self._by_bytes: weakref.WeakValueDictionary[object, _Offloaded] = weakref.WeakValueDictionary()
        self._fetched: weakref.WeakKeyDictionary[_Activation, None] = weakref.WeakKeyDictionary()  # the oldest first
        self._leaving = _InFlight(in_flight_bytes)
        self._arriving = _InFlight(in_flight_bytes)
        self._held_back: weakref.WeakKeyDictionary[_Activation, _Operator] = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        self._staying.forget_models()  # their buffers may have been replaced since the last block
        torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack).__enter__()

    def __exit__(self, *failure: object) -> None:
        torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack).__exit__(*failure)
        with self._lock:
            self._by_bytes.clear()
            if failure[0] is None:
                self._send_held_back(running=None)

    def pack(self, tensor: torch.Tensor) -> _Saved:
        with self._lock:
            if self._held_back:
                self._send_held_back(running=_running_operator())
            if tensor in self._staying:
                return _Saved(tensor)
            _use_on_current_stream(tensor)
            saved = self._offload(tensor)
            self._leaving.wait_for_room()
            return saved

    def _send_held_back(self, running: _Operator | None) -> None:
        """Start the copies that waited for an operator of this thread, unless that is still running."""
        for activation, operator in list(self._held_back.items()):
            if operator.thread == threading.get_ident() and operator != running:
                del self._held_back[activation]
                self._leaving.add(activation.left, activation.leave())
        self._leaving.wait_for_room()

    def _offload(self, tensor: torch.Tensor) -> _Offloaded:
        """Only views of one base share a copy, since only they have one version counter to tell that it still holds."""
        base = base_of(tensor)
        storage = tensor.untyped_storage()
        span = _span_to_move(tensor)
        key = (id(base), tensor._version, storage.data_ptr(), span)
        earlier = self._by_bytes.get(key)
        if earlier is not None and earlier.activation.base() is base:
            saved = _Offloaded(tensor, earlier.activation, next(self._positions))
        else:
            activation = _Activation(tensor, span)
            saved = self._by_bytes[key] = _Offloaded(tensor, activation, next(self._positions))
            if base.grad_fn is None:  # its operator may fill it yet and count no write, as RReLU does with its noise
                self._held_back[activation] = _running_operator()
            else:
                self._leaving.add(activation.left, activation.leave())
        self._saved[saved.position] = saved
        return saved

    def unpack(self, saved: _Saved) -> torch.Tensor:
        with self._lock:
            self._by_bytes.clear()  # the next step may refill an input through `data`, which counts no write
        saved.check_unchanged()
        if not isinstance(saved, _Offloaded):
            return saved.tensor
        with self._lock:
            saved.unpacked_in = torch._C._current_graph_task_id()
            wanted = [saved.activation, *self._first_within_limit(self._needed_after(saved))]
            self._drop_all_but(wanted)
            for activation in wanted:
                self._fetch(activation)
            data = saved.activation.on_current_stream()
        return _with_data(saved.tensor, saved.view.over(data, saved.activation.span))

    def _needed_after(self, saved: _Offloaded) -> Iterator[_Activation]:
        """The backward pass needs them in about the reverse of the order in which they were saved."""
        for position in reversed(range(saved.position - _MOST_AHEAD, saved.position)):
            earlier = self._saved.get(position)
            if earlier is None or earlier.activation is saved.activation:
                continue
            if earlier.unpacked_in != saved.unpacked_in:
                yield earlier.activation

    def _first_within_limit(self, activations: Iterable[_Activation]) -> list[_Activation]:
        """One at least, however large."""
        chosen: list[_Activation] = []
        nbytes = 0
        for activation in dict.fromkeys(activations):
            nbytes += len(activation.span)
            if chosen and nbytes > self._limit:
                break
            chosen.append(activation)
        return chosen

    def _drop_all_but(self, wanted: list[_Activation]) -> None:
        """For a graph that is retained, or only partly run. The latest stay, as a node unpacks in any order."""
        others = [activation for activation in self._fetched if activation not in wanted]
        others.reverse()
        for activation in others[len(self._first_within_limit(others)) :]:
            activation.drop_fetched()
            del self._fetched[activation]

    def _fetch(self, activation: _Activation) -> None:
        if activation.is_fetched:
            return
        self._arriving.wait_for_room()
        arrived = activation.fetch()
        self._fetched[activation] = None
        if arrived is not None:
            self._arriving.add(arrived, len(activation.span))


class _InFlight:
    """The copies in one direction that may not have ended, and the device memory that each holds until then."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._copies: deque[tuple[Future[None], int]] = deque()
        self._nbytes = 0

    def add(self, ended: Future[None], nbytes: int) -> None:
        self._copies.append((ended, nbytes))
        self._nbytes += nbytes

    def wait_for_room(self) -> None:
        while self._nbytes > self._limit:
            ended, nbytes = self._copies[0]
            blocks_until(ended)
            self._copies.popleft()
            self._nbytes -= nbytes


def _span_to_move(tensor: torch.Tensor) -> range:
    """A view that spans most of its base takes it all, as a fused projection's queries are followed by its keys."""
    span = span_of([View.of(tensor)])
    base = base_of(tensor)
    if base.layout is not torch.strided or base.is_nested or base.untyped_storage() is not tensor.untyped_storage():
        return span
    whole = span_of([View.of(tensor), View.of(base)])
    return whole if 2 * len(span) > len(whole) else span


def _use_on_current_stream(tensor: torch.Tensor) -> None:
    """We free memory sooner than autograd would, and the stream that it was allocated on may be another."""
    tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def _with_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, with the version counter of `tensor`."""
    alias = tensor.detach()
    alias.data = data
    return alias
