"""Keep accelerate's idea of the running loader in step with the batch in hand.

A loader that accelerate has prepared enters itself in a global `GradientState`, and marks itself there when it gives
its last batch. Gradient accumulation and `gather_for_metrics` read that mark. A loader that is read ahead would set it
too early, and then leave. So the loaders that a producer runs, however they are wrapped, are entered in a list of that
producer, and the consumer enters a stand-in that shows what they said as each batch was read.
"""

import sys
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

_running: ContextVar[list[Any] | None] = ContextVar("asynctensor_prefetch_loaders", default=None)


class LoaderMarks(NamedTuple):
    end_of_dataloader: bool
    remainder: int
    iteration: int  # its epoch
    loader: Any


def _gradient_state() -> Any:
    """None until the program has made an `Accelerator`. All instances share one `__dict__`."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    return kind() if kind is not None and kind._shared_state else None


def divert_loaders() -> None:
    """In the producer's own context, before it starts the source."""
    state = _gradient_state()
    if state is not None:
        _running.set([])
        state._add_dataloader, state._remove_dataloader = _add, _remove


def _add(loader: Any) -> None:
    running, state = _running.get(), _gradient_state()
    if running is None:
        type(state)._add_dataloader(state, loader)
        return
    if type(loader).__name__ == "DataLoaderDispatcher" and loader.state.num_processes > 1:
        raise ValueError(
            "prefetch cannot read ahead of a loader that broadcasts each batch, since that would race with the "
            "training's own collectives; give the Accelerator DataLoaderConfiguration(dispatch_batches=False)"
        )
    running.append(loader)


def _remove(loader: Any) -> None:
    running, state = _running.get(), _gradient_state()
    if running is None:
        type(state)._remove_dataloader(state, loader)
    else:
        running[:] = [each for each in running if each is not loader]


def current_marks() -> LoaderMarks | None:
    """For the producer, just after it has read a batch."""
    running = _running.get()
    if not running:
        return None
    loader = running[-1]
    return LoaderMarks(loader.end_of_dataloader, loader.remainder, loader.iteration, loader)


class LoaderInHand:
    """The stand-in, for one pass of the consumer."""

    end_of_dataloader, remainder = False, -1
    iteration = 0
    loader: Any = None
    _is_entered = False

    def show(self, marks: LoaderMarks | None) -> None:
        """With None it leaves, as a loader does at its end."""
        if marks is not None:
            self.end_of_dataloader, self.remainder, self.iteration, self.loader = marks
        if (marks is not None) != self._is_entered:
            self._is_entered = marks is not None
            with suppress(AttributeError):  # accelerate's state has been reset
                state = _gradient_state()
                change = type(state)._add_dataloader if self._is_entered else type(state)._remove_dataloader
                change(state, self)
