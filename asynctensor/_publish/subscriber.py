"""`Subscriber` and its updates. The dunder coroutines here run on the caller's event loop."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, TypeVar, final

import anyio
import numpy as np

from asynctensor._errors import TransferCancelled
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename, Selection
from asynctensor._publish import fetching
from asynctensor._publish.applying import Application, Progress, hashes_of
from asynctensor._publish.fetching import Fetched
from asynctensor._publish.root import Root
from asynctensor._publish.watching import RootReplaced, fetchable_versions
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import Coro, all_ended
from asynctensor._runtime.transfer import Transfer
from asynctensor._types import PlaceLike, Tree

T = TypeVar("T")


@final
class Update:
    """A version that has been downloaded and verified, and is ready to apply. ``Subscriber.fetch`` makes these.

    Attributes:
        version: The number of the version.
        nbytes: The size of the files that were fetched, less the tensors that ``keys`` leaves out.
        changed: The names of the tensors that differ from the subscriber's version, or all of them if it had none.
    """

    version: int
    nbytes: int
    changed: list[str]

    def __init__(self, progress: Progress, fetched: Fetched, keys: list[str] | None) -> None:
        self._keys = keys
        self._progress = progress
        self._fetched = fetched
        self.version = fetched.target.manifest.number
        self.nbytes = fetched.nbytes
        self.changed = _changed(fetched)

    def apply(
        self,
        out: Tree = None,
        place: PlaceLike = "cpu",
        *,
        framework: str | None = None,
        like: Tree = None,
        rename: Rename | None = None,
        strict: bool = True,
        missing: Missing = "error",
        verify: bool = True,
    ) -> Transfer[Any]:
        """Start to bring ``out`` to this version in place, or to make new arrays that hold it.

        Nothing is written until all the checks have passed. From then on it finishes, also when it is cancelled, so
        ``Subscriber.version`` always tells what ``out`` holds. Do not use ``out`` until the transfer is done.

        Args:
            out: The weights, as an array or a tree of arrays on any place. They are matched by name. It may be left
                out only for an update that starts from a full copy, as a subscriber's first does.
            place: Where new arrays go.
            framework: The kind of the new arrays, as for ``load``.
            like: A template, in whose form the new arrays come, as for ``load``.
            rename: A function from a published name to a new name, or to ``None`` to skip that tensor or value.
            strict: Whether it is an error if the version has a tensor that ``out`` or ``like`` lacks.
            missing: ``"keep"`` leaves what ``out`` or ``like`` has and the version lacks as it is.
            verify: Whether to hash all of ``out``, to see that it is at the version that the deltas start from.
                Otherwise only the elements that are about to change are checked, and only they cross a device's link.

        Returns:
            A transfer whose result is the published tree, with the arrays of ``out`` if that was given. With
            ``rename``, or a subscriber's ``keys``, it is a flat dict by name.

        Raises:
            ValueError: The update has only deltas, and ``out`` is missing.
            MismatchError: ``out`` has other names, shapes or dtypes, or is not at the version that the deltas start
                from. The transfer raises this. After deltas have failed so, the next fetch starts from a full copy.

        Example:
            >>> await update.apply(out=model.state_dict())
        """
        options = ReadOptions(
            place=place,
            framework=framework,
            out=out,
            like=like,
            keys=self._keys,
            rename=rename,
            strict=strict,
            missing=missing,
            verify=verify,
            offered=("rename", "strict", "missing"),
        )
        application = Application(self._progress, self._fetched, options)
        return application.launch(Job[Any](f"the update to version {self.version}", kind="update"))

    def __repr__(self) -> str:
        return f"<Update to version {self.version}: {len(self.changed)} tensors, {self.nbytes} bytes>"


@final
class Subscriber:
    """Follows the versions that a ``Publisher`` puts on a store, for one copy of the weights.

    ``async for`` gives an update for each newer version that it finds. Leaving a ``with`` or ``async with`` block
    cancels the fetches, ends such loops, and waits for the updates that are being applied.

    Args:
        root: The folder or URL that holds the versions. A folder need not exist yet, but a bucket must.
        keys: Names, glob patterns or subtrees, as for ``load``. Only these tensors are fetched and applied.
        storage_options: Options for the store behind a URL, such as credentials.

    Raises:
        TypeError: ``root`` is not a path or a URL, or ``keys`` has something other than strings.
        ValueError: ``root`` is on a web server.

    Example:
        >>> async with at.Subscriber("weights") as subscriber:
        ...     async for update in subscriber:
        ...         async with paused:
        ...             await update.apply(out=model.state_dict())
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keys: str | Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._root = Root(root, storage_options)
        if isinstance(keys, Iterator):  # each fetch needs them
            keys = list(keys)
        Selection(keys, None)  # it checks them
        self._keys: list[str] | None = None
        if keys is not None:
            self._keys = [keys] if isinstance(keys, str) else list(keys)
        self._progress = Progress()
        self._fetches: set[Job[Any]] = set()
        self._has_left = False
        self._has_pinned = False  # since `async for` last asked for an update

    @property
    def version(self) -> int | None:
        """The version that was applied last. It is None at first, and when the weights are not at a known version."""
        state = self._progress.state
        return None if state is None else state.manifest.number

    def versions(self) -> Transfer[list[int]]:
        """Start to list the versions that can be fetched.

        It checks that the files which each needs are there and whole. Only ``fetch`` reads and verifies their tensors.

        Returns:
            A transfer whose result is their numbers, oldest first.

        Raises:
            FileNotFoundError: The bucket does not exist. The transfer raises this.

        Example:
            >>> *_, previous, newest = await subscriber.versions()
        """
        return self._start(f"the listing of {self._root.name}", "listing", partial(fetchable_versions, root=self._root))

    def fetch(self, version: int | None = None) -> Transfer[Update]:
        """Start to wait for a version, and then to download and verify it.

        It goes there by the cheaper way: the deltas since the subscriber's own version, or a full copy and the deltas
        after it. It touches no weights, and starts after the updates that are being applied.

        Args:
            version: The very version to fetch, which may be older than the subscriber's or not yet published. By
                default it is the newest, as soon as that is newer than the subscriber's.

        Returns:
            A transfer whose result is the update. One that starts from a full copy holds that in host memory.

        Raises:
            FormatError: A file that is needed is damaged, missing or from another root. The message names the newest
                version that can be fetched. The transfer raises this and the following.
            FileNotFoundError: ``version`` is no longer kept, or the bucket does not exist.
            MismatchError: One of the subscriber's ``keys`` matches nothing.

        Example:
            >>> update = await subscriber.fetch()
            >>> weights = await update.apply(place="cuda:0")
        """
        if version is not None:
            version = whole_number("version", version, least=1)
            self._has_pinned = True
        return self._fetch(version, iterating=False)

    def __aiter__(self) -> Self:
        if self._has_pinned:  # only a new loop ends a rollback, so one that rolls back in its body does not go round
            self._progress.iterated = None
        return self

    async def __anext__(self) -> Update:
        self._has_pinned = False
        try:
            if not self._has_left:
                update = await self._fetch(None, iterating=True)
                self._progress.iterated = update._fetched.target.manifest  # noqa: SLF001
                return update
        except TransferCancelled:
            if not self._has_left:
                raise
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        self._has_left = False
        return self

    def __exit__(self, *exception: object) -> None:
        self._close().result()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._close()

    def __repr__(self) -> str:
        return f"<Subscriber {self._root.name}, at version {self.version}>"

    def _fetch(self, version: int | None, *, iterating: bool) -> Transfer[Update]:
        work = partial(self._find_update, version=version, iterating=iterating)
        return self._start(f"the fetch from {self._root.name}", "fetch", work)

    def _start(self, label: str, kind: str, work: Callable[[Job[T]], Coro[T]]) -> Transfer[T]:
        # It claims no path, since it waits for the publisher, which may be in this process.
        with Job[T](label, kind=kind) as job:
            job.on_end(partial(self._fetches.discard, job))
            self._fetches.add(job)
            self._progress.queue.hold_back(job)
            job.start(partial(work, job))
        return Transfer(job)

    async def _find_update(self, job: Job[Update], version: int | None, iterating: bool) -> Update:
        """The work of a fetch, which runs on our threads."""
        progress = self._progress
        state = progress.state
        known = None if state is None else state.manifest
        iterated = progress.iterated
        if iterating and iterated is not None and (known is None or iterated.number > known.number):
            known = iterated
        try:
            return Update(
                progress, await fetching.fetch(job, self._root, self._keys, state, known, version), self._keys
            )
        except RootReplaced:
            progress.forget()
            raise

    def _close(self) -> Transfer[None]:
        self._has_left = True
        fetches = self._fetches.copy()
        for each in fetches:
            each.cancel()
        with Job[None](f"the wait for the updates from {self._root.name}", kind="wait") as job:
            self._progress.queue.hold_back(job)
            job.start(partial(all_ended, [each.outcome for each in fetches]))
        return Transfer(job, wait_cancels=False)


def _changed(fetched: Fetched) -> list[str]:
    base = fetched.base
    target = fetched.target
    table = target.table
    if base is None:
        return [table.names[row] for row in sorted(target.followed)]
    if fetched.weights is None:
        rows = {target.segments.rows[segment] for segment in np.flatnonzero(base.hashes != target.hashes).tolist()}
        return [table.names[row] for row in sorted(rows)]
    old = base.table
    before = {name: (old.dtypes[row], old.shapes[row], hashes_of(base, row)) for row, name in enumerate(old.names)}
    return [
        name
        for row, name in enumerate(table.names)
        if row in target.followed and before.get(name) != (table.dtypes[row], table.shapes[row], hashes_of(target, row))
    ]
