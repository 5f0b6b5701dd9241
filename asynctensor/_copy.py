"""The verbs that copy between places, and wait for devices.

`tensor_copy_sync` runs on the caller's event loop. The other coroutines are ours, and run on our threads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from asynctensor._devices.backend import device_errors
from asynctensor._devices.channels import Event, current_streams, order_after
from asynctensor._devices.context import DeviceContext, channels_of, get_context
from asynctensor._devices.foreign import on_device_for, place_of_stream
from asynctensor._devices.memory import copy_bytes
from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine import ordering
from asynctensor._engine.compare import have_same_values
from asynctensor._engine.footprint import NOTHING, Footprint
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import SMALL_BYTES, Pipeline
from asynctensor._engine.plans.copy import copy_inline, copy_overlapping, copy_regions, may_copy_inline
from asynctensor._engine.region import dense_order, is_bytewise
from asynctensor._engine.regions import Regions, distinct, pick
from asynctensor._engine.sources.base import Sources
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import PlaceError
from asynctensor._interop.capture import Captured, capture_movable, describe
from asynctensor._interop.destinations import Destinations
from asynctensor._interop.dtensors import CapturedShards, Sharding, shard_problem
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.jax_placed import split_place
from asynctensor._interop.frameworks.registry import ARRAY_TYPES, JAX, NUMPY, TORCH, framework_of, is_array
from asynctensor._interop.matching import Match, Rules, Side
from asynctensor._interop.results import Results, captured_after_cast, cast_dtype, finish_all
from asynctensor._runtime.job import Job
from asynctensor._runtime.progress import ProgressOption, check_progress
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.tasks import call, submit
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._trees.composites import may_be_composite
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import PLAIN_TYPES, Branch, Opens, flatten, unflatten
from asynctensor._types import DTypeLike, PlaceLike, Stream, Tree

T = TypeVar("T")

_SOURCE = "the source"  # in messages


def tensor_copy(
    src: Tree,
    place: PlaceLike = None,
    *,
    out: Tree = None,
    ctx: DeviceContext | None = None,
    framework: str | None = None,
    dtype: DTypeLike = None,
    cast: bool = False,
    progress: ProgressOption = None,
) -> Transfer[Any]:
    """Start to copy an array or a tree of arrays, into new memory on ``place`` or into ``out``.

    A source of up to 1 MiB may be changed as soon as the call returns, and a larger one when the transfer's
    ``released`` is done. Leave ``out`` alone until the transfer is done.

    Args:
        src: An array, or a tree of mappings, lists and tuples that holds arrays and plain values. Of a
            ``DTensor``, this rank's shard is copied, and the result is a ``DTensor`` too.
        place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``. With neither this nor ``out``, each
            array is copied on its own place.
        out: An array, or a tree with the same names as ``src``, to fill in place.
        ctx: A context of one of the places, to run the copy in place of the shared one.
        framework: The kind of the new arrays: ``"numpy"``, ``"cupy"``, ``"torch"``, ``"jax"`` or ``"tensor"``. By
            default each keeps its source's kind, if that can live on the place.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        cast: Whether an array of ``out`` may have another floating-point dtype than its source.
        progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.

    Returns:
        A transfer whose result has the structure of ``src``, and holds the new arrays or those of ``out``. Tensors
        that are tied get one new array.

    Raises:
        MismatchError: The names, shapes or dtypes of ``out`` differ from the source's, or one array of ``out`` would
            get two different tensors.
        PlaceError: The place is unknown or unavailable, or does not suit ``out``, ``ctx`` or ``framework``.
        TypeError: ``src`` or ``out`` is not an array or a tree of usable arrays.
        ValueError: An array of ``out`` is read-only.
        SourceChanged: A large source was changed too early. The transfer raises this.
        DeviceError: A device failed or ran out of memory. The transfer raises this too.

    Example:
        >>> batch = await at.tensor_copy({"x": images, "y": labels}, "cuda:0")
    """
    plain = ctx is None and framework is None and dtype is None and progress is None
    if plain and (place is None or (type(place) in (str, Place) and place == "cpu")):
        done = _copy_one_small_array(src, out)
        if done is not None:
            return done
    return _Copy(src, place, out=out, ctx=ctx, framework=framework, dtype=dtype, cast=cast).start(progress)


async def tensor_copy_sync(
    src: Tree,
    place: PlaceLike = None,
    *,
    out: Tree = None,
    ctx: DeviceContext | None = None,
    framework: str | None = None,
    dtype: DTypeLike = None,
    cast: bool = False,
    progress: ProgressOption = None,
) -> Any:
    """Copy as ``tensor_copy`` does, after all earlier work of the contexts of both places, and wait for the end.

    This is a coroutine of the caller's event loop, so nothing starts until it is awaited.

    Args:
        src: An array, or a tree of mappings, lists and tuples that holds arrays and plain values.
        place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``. With neither this nor ``out``, each
            array is copied on its own place.
        out: An array, or a tree with the same names as ``src``, to fill in place.
        ctx: A context of one of the places, to run the copy in place of the shared one.
        framework: The kind of the new arrays: ``"numpy"``, ``"cupy"``, ``"torch"``, ``"jax"`` or ``"tensor"``. By
            default each keeps its source's kind, if that can live on the place.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        cast: Whether an array of ``out`` may have another floating-point dtype than its source.
        progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.

    Returns:
        A tree with the structure of ``src``, which holds the new arrays or those of ``out``.

    Raises:
        MismatchError: The names, shapes or dtypes of ``out`` differ from the source's, or one array of ``out`` would
            get two different tensors.
        PlaceError: The place is unknown or unavailable, or does not suit ``out``, ``ctx`` or ``framework``.
        TypeError: ``src`` or ``out`` is not an array or a tree of usable arrays.
        ValueError: An array of ``out`` is read-only.
        DeviceError: A device failed or ran out of memory.

    Example:
        >>> on_host = await at.tensor_copy_sync(weights, "cpu")
    """
    check_progress(progress)
    copy = _Copy(src, place, out=out, ctx=ctx, framework=framework, dtype=dtype, cast=cast)
    for waiting in copy.wait_for_contexts():  # their functions may write the source, so it is taken only afterwards
        await waiting
    transfer = copy.start(progress)
    del copy  # only the job keeps the arrays
    return await transfer


def synchronize(x: PlaceLike | Stream) -> Transfer[None]:
    """Start to wait for the work queued so far on a stream, before an event, or on a place.

    Args:
        x: A stream, an event, or a place. For a place, the work is that of its shared context and of the caller's
            current streams.

    Returns:
        A transfer that is done when that work is.

    Raises:
        TypeError: ``x`` is not a stream, an event or a place.
        PlaceError: The place is unknown or unavailable.
        DeviceError: The device failed. The transfer raises this.

    Example:
        >>> await at.synchronize("cuda:0")
    """
    name = type(x).__name__
    if isinstance(x, str | Place) or name in ("device", "Device"):
        place = usable_place(x)
        streams = [get_context(place).stream, *current_streams(place)]
        return Transfer(channels_of(place).start_wait(streams, with_jobs=True), wait_cancels=False)
    if (owner := place_of_stream(x)) is not None:
        return Transfer(channels_of(owner).start_wait([x], with_jobs=False), wait_cancels=False)
    if not callable(getattr(x, "synchronize", None)):
        raise TypeError(f"synchronize takes a stream, an event or a place, not a {name}")
    with Job[None](f"the wait for the {name}", kind="wait") as job:
        job.start(partial(_until_synchronized, job, x))
    return Transfer(job, wait_cancels=False)


class _Waitable(Protocol):
    def synchronize(self) -> object: ...


def _synchronize(event: _Waitable) -> None:
    with on_device_for(event):
        event.synchronize()


async def _until_synchronized(job: Job[None], event: _Waitable) -> None:
    done = submit(unbounded, _synchronize, event)
    await job.until(done)
    with device_errors("a device", "reach an event"):
        done.result()


def _copy_one_small_array(src: Tree, out: Tree) -> Transfer[Any] | None:
    """The commonest small call, without the cost of trees, matching and plans. None for any other."""
    kind = framework_of(src)
    if kind is None or kind not in (NUMPY, TORCH) or (out is not None and type(out) is not type(src)):
        return None
    if kind is TORCH and may_be_composite(type(src)):  # type: ignore[arg-type]  # as a DTensor is too
        return None
    source = describe(kind, src, "")
    if source.place is not CPU or source.strides is not None or source.flags:
        return None
    if not 0 < source.nbytes <= SMALL_BYTES or ordering.is_memory_claimed():
        return None
    if out is None:
        target = kind.allocate(CPU, source.shape, source.dtype, None, None)
        out = target.owner
    else:
        target = describe(kind, out, "")
        if (
            target.place is not CPU
            or target.readonly
            or target.shape != source.shape
            or not is_bytewise(target, source)
        ):
            return None
        kind.will_write_all([out])
    job = Job[Any]("tensor_copy", kind="tensor_copy", total_bytes=source.nbytes)
    copy_bytes(target.address, source.address, source.nbytes)  # right also where they overlap
    counters.moved(CPU, CPU, source.nbytes)
    job.end(out)
    return Transfer(job)


def copy_batch(
    batch: Tree, place: PlaceLike, *, framework: str | None = None, is_private: bool = False, is_filled: bool = False
) -> Transfer[Any]:
    """As `tensor_copy`, but arrays that cannot be moved pass through, and each name gets memory of its own.

    A loop may mask the labels in place, although the collator gave the same tensor as the inputs. The batch
    `is_private` if nobody else can change it, and `is_filled` if no stream is still to write it.
    """
    streams = CallerStreams(follows_pinned=not (is_private or is_filled))
    copy = _Copy(batch, place, framework=framework, capture_source=capture_movable, streams=streams, keeps_ties=False)
    return copy.start(None, is_private=is_private)


def copy_at_once(src: Tree, out: Tree, *, is_private: bool = False) -> Transfer[Any]:
    """As `tensor_copy`, between a device and pinned memory of ours, but queued whole instead of chunk by chunk.

    So a stream can be ordered after it however busy the device is, and it goes on without the GIL.
    """
    copy = _Copy(src, None, out=out, streams=CallerStreams(follows_pinned=False))
    return copy.start(None, is_private=is_private, at_once=True)


def _capture_all(src: Tree, streams: CallerStreams) -> Captured:
    return CapturedShards(flatten(src, is_array, keep_types=True, array_types=ARRAY_TYPES, opens=Opens.STATES), streams)


class _Copy:
    """One call's arguments, checked. Only its job keeps it, and so the caller's arrays, alive."""

    def __init__(
        self,
        src: Tree,
        place: PlaceLike,
        *,
        out: Tree = None,
        ctx: DeviceContext | None = None,
        framework: str | None = None,
        dtype: DTypeLike = None,
        cast: bool = False,
        capture_source: Callable[[Tree, CallerStreams], Captured] = _capture_all,
        streams: CallerStreams | None = None,
        keeps_ties: bool = True,
    ) -> None:
        if ctx is not None and not isinstance(ctx, DeviceContext):
            raise TypeError(f"ctx must be a DeviceContext, such as get_context(place) gives, not {ctx!r}")
        target = None
        placed = None
        if place is not None:
            target, framework, placed = split_place(place, framework)
        if placed is not None and out is not None:
            raise PlaceError(f"place is {place!r:.80}, where arrays cannot be filled; with out, leave place out")
        wanted = cast_dtype(dtype)
        self._context = ctx
        self._streams = streams or CallerStreams()
        self._source = source = capture_source(src, self._streams)
        if not source.leaves and not isinstance(source.skeleton, (Branch, *PLAIN_TYPES)):
            raise TypeError(f"tensor_copy takes an array or a tree of arrays, not a {type(src).__name__}")
        self._dtensors = source.dtensors if isinstance(source, CapturedShards) else {}
        self._results = Results(target if out is None else None, framework, self._streams, placed)

        # These have an item for each source.
        self._dtypes = captured_after_cast(source, wanted)
        self._places: list[Place]  # of the destinations
        self._frameworks: list[Framework]  # of the new arrays, without `out`
        self._rows: list[int]  # in `out`, with it

        self._repeated: dict[int, int] = {}  # for each source that shares an earlier one's destination, that one
        self._out: Destinations | None = None
        if out is None:
            self._plan_new(target, framework, keeps_ties)
        else:
            self._out = Destinations(out, self._streams, keep_types=True, shards=True)
            self._plan_out(self._out, target, cast)
        self._involved = distinct([*source.places, *distinct(self._places)])
        if ctx is not None:
            self._check_context(ctx)

    def _plan_new(self, target: Place | None, framework: str | None, keeps_ties: bool) -> None:
        source = self._source
        if target is None:
            self._places = source.regions.places
        else:
            self._places = [target] * len(source.regions)
            if not target.is_host and (framework is None or self._results.requested is TORCH):
                for row in source.rows_bound_to_host():
                    self._places[row] = CPU
        self._frameworks = self._results.choose_all(self._places, self._dtypes, source.frameworks, source.names)
        # One array of JAX often stands for many, and it refuses to have one buffer donated twice.
        if keeps_ties and self._results.requested is not JAX:
            for row, first in source.ties().items():
                is_alike = self._places[row] is self._places[first] and self._dtypes[row] is self._dtypes[first]
                if is_alike and source.frameworks[row] is not JAX:
                    self._repeated[row] = first

    def _plan_out(self, out: Destinations, target: Place | None, cast: bool) -> None:
        source = self._source
        targets = out.side(source.names)._replace(shapes=out.regions.shapes)  # shards are copied to shards
        ties = source.ties() if targets.ties else {}
        sources = Side(source.names, source.regions.shapes, self._dtypes, ties, composite_of_slots(source.skeleton))
        self._match = Match(sources, targets, Rules(cast=cast, offered=("cast",), resize_obstacle=out.resize_obstacle))
        if self._dtensors or out.dtensors:
            for row, other in self._match.pairs():
                if problem := shard_problem(source.names[row], self._dtensors.get(row), out.dtensors.get(other)):
                    self._match.problems.append(problem)
        self._match.raise_unless_fits(_SOURCE)
        self._rows = self._match.targets_of(range(len(source.names)))
        self._repeated = self._match.repeated()
        self._places = pick(out.regions.places, self._rows)
        for place in distinct(self._places):
            if target is not None and not _is_on(place, target):
                raise PlaceError(f"place is {target}, but out is on {place}; with out, leave place out")

    def _check_context(self, ctx: DeviceContext) -> None:
        channels_of(ctx.place, ctx).check_open()
        if self._involved and not any(_is_on(each, ctx.place) for each in self._involved):
            places = " and ".join(map(str, self._involved))
            raise PlaceError(f"ctx is of {ctx.place}, but the copy touches only {places}")

    def wait_for_contexts(self) -> list[Transfer[None]]:
        contexts = {*map(get_context, self._involved), *filter(None, [self._context])}
        return [context.wait() for context in contexts]

    def start(self, progress: ProgressOption, *, is_private: bool = False, at_once: bool = False) -> Transfer[Any]:
        """The source `is_private` if it is memory of ours, which nobody will change."""
        source = self._source
        out = self._out
        nbytes = source.regions.nbytes - sum(pick(source.regions.sizes, self._repeated))
        job = Job[Any]("tensor_copy", kind="tensor_copy", total_bytes=nbytes, progress=progress)
        if out is not None:
            self._resize(out)
        if not progress and self._may_finish_inline():
            dsts, srcs = self._sides()
            copy_inline(dsts, srcs)
            job.end(self._result(dsts))
            return Transfer(job)
        if out is not None:
            out.watch(job)
        events = self._streams.events()
        stays = not all(place.is_host for place in distinct(self._places))
        sources = Sources(source) if is_private else source.take(stay_on_device=stays)
        return launch(
            job,
            partial(self._run, sources),
            reads=sources,
            writes=NOTHING if out is None else Footprint(out.regions),
            events=events,
            places=[each for each in self._involved if not each.is_host] or source.places,
            context=self._context,
            snapshot=at_once,
            touches_pinned=not self._only_uploads_pinned(events),
        )

    def _only_uploads_pinned(self, events: list[Event]) -> bool:
        """Whether a device reads all pinned sources itself, behind these events, so that the host need not wait."""
        sources = self._source.regions
        places = distinct(self._places)
        if not self._streams.holds_the_host or any(place.is_host for place in places):
            return False
        if len({event.place.kind for event in events}) > 1 or sources.converted_rows(self._dtypes):
            return False
        if self._out is None:
            return True
        return not self._out.regions.take(self._rows).converted_rows(self._dtypes)

    def _resize(self, out: Destinations) -> None:
        sources = self._source.regions
        if pick(out.regions.shapes, self._rows) != sources.shapes:
            for row, region in zip(self._rows, sources, strict=True):
                if out.regions.shapes[row] != region.shape:
                    out.leaves[row]._resize_for_copy(region.shape, dense_order(region))
                    out.regions[row] = out.leaves[row]._region()
        out.set_lods(self._rows, self._source.lods)

    def _may_finish_inline(self) -> bool:
        sources = self._source.regions
        out = self._out
        if self._context is not None or sources.dtypes != self._dtypes:  # a cast may import ml_dtypes
            return False
        if self._streams.holds_the_host or self._doubles():
            return False
        if out is None and distinct(self._places) not in ([], [CPU]):  # allocating elsewhere may block
            return False
        return may_copy_inline(sources, None if out is None else out.regions)

    def _doubles(self) -> dict[int, int]:
        if self._out is None or not self._repeated:
            return {}
        return self._match.doubles()

    async def _check_doubles(self, pipeline: Pipeline) -> None:
        """Raise, before anything is written, if one array of `out` would get two different tensors."""
        doubles = self._doubles()
        if not doubles:
            return
        assert self._out is not None
        sources = self._source.regions
        for row, first in doubles.items():
            dtype = self._out.regions.dtypes[self._rows[row]]
            is_alike = sources.shapes[row] == sources.shapes[first]
            if not (is_alike and await have_same_values(pipeline, sources[row], sources[first], dtype)):
                self._match.add_differing(row, first)
        self._match.raise_unless_fits(_SOURCE)

    def _written(self, column: list[T]) -> list[T]:
        """The items of the sources that are copied."""
        if not self._repeated:
            return column
        return [item for row, item in enumerate(column) if row not in self._repeated]

    def _sides(self) -> tuple[Regions, Regions]:
        """The destinations and their sources. It allocates those, or tells `out` that it is about to change."""
        sources = self._source.regions
        if self._repeated:
            sources = sources.take(self._written(list(range(len(sources)))))
        if self._out is not None:
            self._out.will_write(self._rows)
            return self._out.regions.take(self._written(self._rows)), sources
        frameworks = self._written(self._frameworks)
        places = self._written(self._places)
        dtypes = self._written(self._dtypes)
        return self._results.allocate_all(frameworks, places, sources.shapes, dtypes, sources.dim_orders()), sources

    def _result(self, dsts: Regions) -> Any:
        source = self._source
        if self._out is not None:
            return unflatten(source.skeleton, pick(self._out.given_leaves, self._rows))
        arrays = finish_all(self._written(self._frameworks), dsts, self._written(source.lods))
        for row, first in sorted(self._repeated.items()):
            arrays.insert(row, arrays[first])
        for row, dtensor in self._dtensors.items():
            arrays[row] = Sharding.of(dtensor).around(arrays[row], dtensor.shape, dtensor.stride())
        return unflatten(source.skeleton, arrays)

    async def _run(self, sources: Sources, pipeline: Pipeline) -> Any:
        await self._check_doubles(pipeline)
        dsts, srcs = self._sides()
        pipeline.events += self._results.events()
        if self._out is None:
            copy = partial(copy_regions, pipeline, dsts, srcs)
        else:
            copy = partial(copy_overlapping, pipeline, dsts, srcs, sources)
        places = distinct(dsts.places)
        uploads = not all(place.is_host for place in places)
        late = self._out is None and any(framework.finishes_late for framework in distinct(self._frameworks))
        if late or not dsts or any(place.is_host for place in places):
            await copy(partial(sources.all_queued, pipeline, uploads_pinned=uploads))
            await sources.all_read(pipeline)
            return await call(unbounded, self._result, dsts) if late else self._result(dsts)
        result = self._result(dsts)

        def all_queued() -> None:
            sources.all_queued(pipeline, uploads_pinned=True)
            pipeline.job.watch.check()
            pipeline.job.written.set(list(pipeline.last_events.values()))
            pipeline.job.handover.set(partial(_hand_over, pipeline, sources, dsts, result))

        await copy(all_queued)
        return result


def _hand_over(pipeline: Pipeline, sources: Sources, filled: Regions, result: Tree, stream: Stream) -> Any:
    """On the caller's thread: order its streams after the copies that are still running."""
    sources.follow_fence()
    for place in distinct(filled.places):
        for each in current_streams(place) if stream is None else [stream]:
            order_after(place, each, list(pipeline.last_events.values()))
    ordering.claim_results(pipeline.job, Footprint(filled))
    return result


def _is_on(place: Place, named: Place) -> bool:
    """A NumPy array in pinned memory is on the CPU too, as far as its owner can tell."""
    return place is named or (named is CPU and place.is_host)
