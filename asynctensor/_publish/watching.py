"""Look at a root: wait for a version, notice that the root was replaced, and tell which versions can be fetched."""

import time
from collections.abc import Callable, Container
from typing import Any, TypeVar

from asynctensor._errors import FormatError
from asynctensor._formats.published import manifest
from asynctensor._formats.published.manifest import Manifest
from asynctensor._publish.downloading import Download
from asynctensor._publish.root import Root
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.tasks import call, submit
from asynctensor._runtime.threads import logger, unbounded
from asynctensor._stores.descriptors import FileSlot

T = TypeVar("T")

# The pause between two listings is a share of the wait so far, so it adds little to the time from step to step.
_PAUSE_SHARE = 1 / 20
_SHORTEST_PAUSE = 0.01
_LONGEST_LOCAL_PAUSE, _LONGEST_REMOTE_PAUSE = 0.1, 1.0  # an object store charges for each listing


class RootReplaced(FormatError):
    """The root has neither a version that a subscriber has had from it, nor a later one."""


async def ask(job: Job[Any], root: Root, function: Callable[[], T]) -> T:
    """Call a function that blocks on the store. A cancellation does not wait for a silent server."""
    await job.until(answer := submit(root.pool, function))
    return answer.result()


async def wait_for_version(job: Job[Any], root: Root, least: int, known: Manifest | None) -> list[int]:
    """List the root until its newest version is `least` or later. `known` has come from there before."""
    began = time.monotonic()
    was_gone = False
    was_empty = False
    longest = _LONGEST_LOCAL_PAUSE if root.location.is_local else _LONGEST_REMOTE_PAUSE
    while True:
        names = await ask(job, root, root.names)
        versions = manifest.versions_among(names)
        newest = max(versions, default=0)
        if newest >= least:
            return versions
        if not names and not was_empty:
            was_empty = True
            await ask(job, root, root.check_bucket_exists)
            if known is None:
                logger.warning("%s is empty or does not exist yet; waiting for a Publisher to write there", root.name)
        if known is not None:
            is_gone = newest < known.number or _has_twin(names, known)
            if is_gone and was_gone:  # one listing beside a publisher may miss the newest file
                raise RootReplaced(
                    f"version {known.number} came from {root.name}, but is no longer there, so it was withdrawn or "
                    "the root has been replaced; the next fetch starts from a full copy"
                )
            was_gone = is_gone
        pause = min(max((time.monotonic() - began) * _PAUSE_SHARE, _SHORTEST_PAUSE), longest)
        await call(unbounded, blocks_until, job.cancellation, pause)
        job.check()


def _has_twin(names: list[str], known: Manifest) -> bool:
    """Whether another version has taken its number. The names of a version's files have its id."""
    if known.full_name in names or known.delta_name in names:
        return False
    own_manifest = manifest.manifest_name(known.number)
    return any(manifest.version_of(name) == known.number for name in names if name != own_manifest)


async def fetchable_versions(job: Job[Any], root: Root, damaged: Container[str] = ()) -> list[int]:
    """Those that a new Subscriber finds all files of, in their right sizes, without the files named in `damaged`."""
    states = await ask(job, root, root.location.list_states)
    if not states:
        await ask(job, root, root.check_bucket_exists)
    download = Download(job, root)
    found: dict[int, Manifest] = {}
    async with FileSlot(job, needed=root.location.is_local):
        for version in await download.manifests(manifest.versions_among(list(states)), skip_damaged=True):
            before = found.get(version.number - 1)
            state = states.get(version.delta_name)
            has_delta = state is not None and state.size == version.delta_bytes and version.delta_name not in damaged
            is_whole = has_delta and before is not None and version.base == before.id
            if not is_whole and version.has_full and version.full_name not in damaged:
                is_whole = await download.can_open_full_copy(version)
            if is_whole:
                found[version.number] = version
    return list(found)
