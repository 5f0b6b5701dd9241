"""Store an exception with a finished job without keeping that job's tensors alive."""

import copy
import traceback

from asynctensor._errors import AsyncTensorError

_EXPECTED = (AsyncTensorError, OSError, EOFError)


def free_memory_of(error: BaseException) -> None:
    """The frames of a MemoryError hold what filled the memory, and passing the error on takes some."""
    if isinstance(error, MemoryError):
        error.__traceback__ = error.__context__ = None


def drop_frames(error: BaseException) -> None:
    """A traceback holds its frames' variables. Where it would help to find a bug, it is kept as text."""
    if error.__traceback__ is not None and not isinstance(error, _EXPECTED):
        error.add_note("Raised in the background, at:\n" + "".join(traceback.format_tb(error.__traceback__)[-6:]))
    seen: set[int] = set()
    chain: list[BaseException | None] = [error]
    while chain:
        link = chain.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            chain += [link.__cause__, link.__context__]


def drop_own_frames(error: BaseException) -> None:
    """Start the traceback at the user's function."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith("asynctensor."):
        entry = entry.tb_next
    error.__traceback__ = entry


def for_one_waiter(error: BaseException) -> BaseException:
    """Raising adds the waiter's frames to an exception, so each waiter gets a copy where that is safe."""
    is_ours = type(error).__module__.partition(".")[0] in ("builtins", "asynctensor")
    if error.__traceback__ is not None or not is_ours or not isinstance(error, _EXPECTED):
        return error
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    return twin
