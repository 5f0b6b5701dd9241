"""`DeviceContext`, and the pool of one shared context for each place."""

import contextvars
import inspect
from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar, final

from asynctensor._devices.channels import Channels, Event, current_streams, order_after, record_event
from asynctensor._devices.place import Place
from asynctensor._devices.registry import on_replaced, pinning_backend
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.modes import CallerModes
from asynctensor._runtime.serial import Turn
from asynctensor._runtime.tasks import call
from asynctensor._runtime.transfer import Transfer
from asynctensor._types import PlaceLike, Stream

T = TypeVar("T")


@final
class DeviceContext:
    """Runs copies and functions for one place, off the event loop.

    ``get_context(place)`` gives the shared context. One made directly has streams of its own; close it with
    ``close()``, ``with`` or ``async with``. Leaving such a block on the shared context only waits for it.

    Args:
        place: The place that the context serves.

    Raises:
        PlaceError: The place cannot be used on this machine.

    Example:
        >>> with at.DeviceContext("sim:0") as context:
        ...     copy = at.tensor_copy(np.ones(4), "sim:0", ctx=context)
    """

    def __init__(self, place: PlaceLike) -> None:
        self._channels = Channels(Place(place))  # other modules get it from `channels_of`
        self._is_shared = False

    @property
    def place(self) -> Place:
        """The place that this context serves."""
        return self._channels.place

    @property
    def stream(self) -> Stream:
        """The stream that submitted functions use: CuPy's or PyTorch's on a GPU, ``None`` on the host."""
        return self._channels.stream

    def submit(self, fn: Callable[..., T], /, *args: object) -> Transfer[T]:
        """Run ``fn(*args)`` on this context's thread, after the functions submitted earlier.

        While it runs, ``stream`` is the current stream, and is ordered after the caller's. It has the caller's
        context variables, PyTorch's grad and autocast modes, and JAX's ``enable_x64`` and default device.

        Args:
            fn: A plain function, not a coroutine function.
            *args: Its arguments.

        Returns:
            A transfer that gives the function's result, once the work that it queued on ``stream`` is done.

        Raises:
            TypeError: ``fn`` is not a plain function.
            RuntimeError: The context is closed.

        Example:
            >>> at.get_context("cpu").submit(sum, [1, 2]).result()
            3
        """
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"submit takes a plain function, to run on another thread, not {fn!r}")
        channels, variables, callers = self._channels, contextvars.copy_context(), current_streams(self.place)
        place, backend, stream = channels.place, channels.backend, channels.stream
        ready = [record_event(place, each, backend) for each in callers]

        modes = CallerModes()

        def run() -> T:
            order_after(place, stream, ready, backend)
            with backend.use_stream(place.index, stream), modes.entered():
                result = variables.run(fn, *args)
                backend.share_arrays(place.index, result, stream, callers)
            return result

        with Job[T](f"{getattr(fn, '__name__', 'a function')} on {place}", kind="function") as job:
            job.runs_user_code, job.patience = True, 0
            channels.track(job)
            job.start(partial(_run_in_turn, channels, job, channels.functions.admit(job), run))
        return Transfer(job)

    def wait(self) -> Transfer[None]:
        """Return a transfer that is done when everything given to this context so far is.

        The failure of an earlier transfer stays with that transfer.

        Example:
            >>> at.get_context("sim:0").wait().result()
        """
        return Transfer(self._channels.start_wait([self.stream], with_jobs=True), wait_cancels=False)

    def close(self) -> Transfer[None]:
        """Refuse new work, and let the work already given go on.

        Returns:
            A transfer that is done when that work is.

        Raises:
            RuntimeError: This is the shared context of its place.

        Example:
            >>> at.DeviceContext("sim:0").close().result()
        """
        if self._is_shared:
            raise RuntimeError(f"the shared context of {self.place} cannot be closed; DeviceContext(place) can")
        self._channels.is_closed = True
        waiting = self._channels.start_wait([self.stream], with_jobs=True)
        waiting.outcome.add_callback(self._channels.drop_channels)
        return Transfer(waiting, wait_cancels=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        (self.wait() if self._is_shared else self.close()).result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await (self.wait() if self._is_shared else self.close())

    def __repr__(self) -> str:
        return f"<DeviceContext {self.place}{', closed' if self._channels.is_closed else ''}>"


async def _run_in_turn(channels: Channels, job: Job[T], turn: Turn, run: Callable[[], T]) -> T:
    try:
        return await call(channels.runner, run, job=job)
    finally:  # also after a failure: what it had queued may still use its arguments
        queued = channels.completion(channels.stream)
        turn.leave()
        await queued


_pool: dict[Place, DeviceContext] = {}


def get_context(place: PlaceLike) -> DeviceContext:
    """Return the context that all transfers on a place share, unless they are given another.

    Args:
        place: The place.

    Raises:
        PlaceError: The place cannot be used on this machine.

    Example:
        >>> at.get_context("cpu") is at.get_context("cpu")
        True
    """
    place = Place(place)
    context = _pool.get(place)
    if context is None:
        context = DeviceContext(place)
        context._is_shared = True
        context = _pool.setdefault(place, context)
    return context


def channels_of(place: Place, context: DeviceContext | None = None) -> Channels:
    """Those of `context` if it is of this place, and else those of the shared context."""
    return (context if context is not None and context.place is place else get_context(place))._channels


def completion_of(event: Event) -> Future[None]:
    return channels_of(event.place).completion_of(event)


def devices_in_use() -> list[Place]:
    """Those whose queued work may be reading or writing pinned memory."""
    places = [place for place in list(_pool) if not place.is_host]
    if (backend := pinning_backend()) is not None:
        places += [Place(backend.name, index) for index in backend.started_devices()]
    return list(dict.fromkeys(places))


def _forget(is_gone: Callable[[Place], bool]) -> None:
    for place in filter(is_gone, list(_pool)):
        _pool.pop(place, None)


on_replaced.append(lambda kind: _forget(lambda place: place.kind == kind))
after_fork(lambda: _forget(lambda place: not place.is_host))
