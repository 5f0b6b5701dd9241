"""The ranks that save or restore together, and how they agree on errors. A process alone is its only peer."""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded

T = TypeVar("T")
U = TypeVar("U")


class Peers:
    """Every rank calls the methods in the same order, and they block. A subclass has the collectives of a group."""

    rank = 0
    size = 1

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank, and give every rank its result or its error."""
        result = failure = None
        if self.rank == 0:
            try:
                result = function()
            except Exception as error:
                failure = self._sendable(error)
        result, failure = self._broadcast((result, failure))
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame
        return result  # type: ignore[return-value]

    def decide(self, value: T, function: Callable[[list[T]], Sequence[U]], error: Exception | None = None) -> U:
        """Have the first rank make an answer for each rank from the values of all.

        If any rank gives an `error`, all raise that of the lowest. So a rank that has failed makes just one more call,
        which meets whichever call the others make next.
        """
        gathered = self._gather((value, error and self._sendable(error)))
        answers = None
        if gathered is not None:
            answers = self._answers(gathered, function)
        answer: U
        answer, failure = self._scatter(answers)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure, error, gathered, answers
        return answer

    def agree(self, error: Exception | None = None) -> None:
        """Raise on every rank if any has failed."""
        self.decide(None, list, error)

    def all_say(self, answer: bool) -> bool:
        return self.decide(answer, lambda answers: [all(answers)] * len(answers))

    def pass_on(self, buffer: Any, source: int | None, destinations: Sequence[int]) -> None:
        """Fill a NumPy array of bytes from `source`, if there is one, and then send it to `destinations`."""

    def _answers(self, gathered: list[tuple[T, Any]], function: Callable[[list[T]], Sequence[U]]) -> list[Any]:
        for rank, (_, failure) in enumerate(gathered):
            if failure is not None:
                if self.size > 1:
                    failure.add_note(f"It was raised on rank {rank}.")
                return [(None, failure)] * self.size
        try:
            return [(answer, None) for answer in function([value for value, _ in gathered])]
        except Exception as error:
            return [(None, self._sendable(error))] * self.size

    def _sendable(self, error: Exception) -> Exception:
        """An error that could not be sent would leave the other ranks waiting."""
        if self.size > 1:
            try:
                pickle.loads(pickle.dumps(error))
            except Exception:
                return RuntimeError(f"{type(error).__name__}: {error}")
        return error

    def _broadcast(self, value: T) -> T:
        return value

    def _gather(self, value: T) -> list[T] | None:
        """Gives None on all ranks but the first."""
        return [value]

    def _scatter(self, values: list[Any] | None) -> Any:
        assert values is not None
        return values[0]


class Together:
    """Runs coroutines that every rank must get through. They talk to the other ranks only by `decide`."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._has_agreed_on_failure = False

    async def run(self, work: Awaitable[T]) -> T:
        """If `work` fails on any rank, every rank raises the same error."""
        if self.peers.size == 1:
            return await work
        self._has_agreed_on_failure = False
        try:
            result = await work
        except Exception as error:
            if not self._has_agreed_on_failure:
                await call(unbounded, self.peers.agree, error)
            raise
        await call(unbounded, self.peers.agree)
        return result

    async def decide(self, value: T, function: Callable[[list[T]], Sequence[U]]) -> U:
        try:
            return await call(unbounded, self.peers.decide, value, function)
        except Exception:
            self._has_agreed_on_failure = True
            raise
