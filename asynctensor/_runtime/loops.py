"""The one way that an event loop waits for our threads."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio  # it loads its own submodules on first use, which under asyncio may be never

from asynctensor._runtime.future import Future

Scheduler = Callable[[Callable[[], object]], object]


def running_asyncio() -> Any:
    """The asyncio module, if this thread runs one of its loops.

    Waits there go straight to asyncio: anyio imports its backend on first use, which stalls the loop
    for tens of milliseconds. anyio's cancel scopes work on these waits all the same.
    """
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or not hasattr(asyncio, "current_task") or asyncio._get_running_loop() is None:
        return None
    is_trio_guest = "trio" in sys.modules and asyncio.current_task() is None and _in_trio_task()
    return None if is_trio_guest else asyncio


def _in_trio_task() -> bool:
    with suppress(RuntimeError, AttributeError):
        return sys.modules["trio"].lowlevel.current_task() is not None
    return False


def current_scheduler() -> Scheduler:
    """A function that any thread may call to run a callback on this loop, without waiting for the loop.

    It raises RuntimeError once the loop has ended, as this does where there is none. anyio's own
    `from_thread` waits for the loop, so this is the one place that looks inside its token.
    """
    if (asyncio := running_asyncio()) is not None:
        return asyncio.get_running_loop().call_soon_threadsafe  # type: ignore[no-any-return]
    token: Any = anyio.lowlevel.current_token().native_token
    return token.run_sync_soon  # type: ignore[no-any-return]


async def until_done(*futures: Future[Any]) -> None:
    """Return once any of `futures` is done. Always lets other tasks run."""
    asyncio = running_asyncio()
    for future in futures:
        if future.done():
            await (asyncio.sleep(0) if asyncio else anyio.lowlevel.checkpoint())
            return
    event = (asyncio or anyio).Event()
    wake = partial(call_soon, current_scheduler(), event.set)
    try:
        for future in futures:
            future.add_callback(wake)
        await event.wait()
    finally:
        for future in futures:
            future.remove_callback(wake)


def call_soon(schedule: Scheduler, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has ended, and whoever was waiting in it
        schedule(callback)


async def drain(future: Future[Any]) -> None:
    """Wait through any further cancellation. The caller re-raises the one that it is handling."""
    with anyio.CancelScope(shield=True):
        while not future.done():
            with suppress(anyio.get_cancelled_exc_class()):  # `Task.cancel()` pierces shields
                await until_done(future)
