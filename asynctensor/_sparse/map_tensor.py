"""`MapTensor`, the public face of a table: each call checks its arguments and takes its turn."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar, final

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.launch import Work
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Shape
from asynctensor._engine.row_moves import as_block
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import MismatchError
from asynctensor._interop.capture import Captured
from asynctensor._interop.results import Results
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._sparse import stored
from asynctensor._sparse.arguments import (
    KEYS,
    VALUES,
    capture_arrays,
    capture_batch,
    exported_arrays,
    fetch_keys,
    fetch_statuses,
)
from asynctensor._sparse.calls import Calls
from asynctensor._sparse.delivery import Slices, WholeExport
from asynctensor._sparse.export import ExportData
from asynctensor._sparse.options import checked_options
from asynctensor._sparse.table import MODIFIED, UNCHANGED, SparseTable
from asynctensor._types import Array, DTypeLike, PlaceLike, Tree

T = TypeVar("T")

# A batch up to this size takes milliseconds, so it stays on the thread that runs its job.
_BRIEF_BYTES = 64 * MIB
_COST_OF_A_KEY = 256  # in bytes of rows


@final
class MapTensor:
    """A table of rows under arbitrary integer keys, which grows as it is used and knows what has changed.

    Calls return transfers, and take effect in call order. One that is cancelled takes effect whole or not at all.

    Args:
        key_dtype: int32 or int64.
        value_dtype: The dtype of the rows.
        value_shape: The shape of one row.
        default_value: What a new row holds: a number, ``"zeros"``, ``"ones"``, ``"normal"`` or ``"uniform"``.
        permit_filter_value: A key is admitted, and gets a stored row, when ``get`` has seen it this many times.
        evict_filter_value: A key expires when more than this many calls of ``put`` have passed it by. With None, no key
            expires.
        refresh_on_read: Whether an inserting ``get`` keeps a key from expiring too.
        place: Where the rows live.
        seed: The seed of random rows. A key's first row depends only on the key and the seed.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A dtype, the shape, the default value or a filter is not valid.
        PlaceError: The place cannot be used on this machine.

    Example:
        >>> table = at.MapTensor("int64", "float32", 2, default_value="zeros")
        >>> table.put([7], np.ones((1, 2), "float32")).result()
        >>> table.get([7, 8]).result().tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """

    _stored_type = "MapTensor"

    def __init__(
        self,
        key_dtype: DTypeLike,
        value_dtype: DTypeLike,
        value_shape: int | Iterable[int],
        *,
        default_value: complex | str = "normal",
        permit_filter_value: int = 1,
        evict_filter_value: int | None = None,
        refresh_on_read: bool = False,
        place: PlaceLike = "cpu",
        seed: int = 0,
    ) -> None:
        filters = (permit_filter_value, evict_filter_value, refresh_on_read)
        options = checked_options(key_dtype, value_dtype, value_shape, default_value, *filters, seed)
        self._adopt(SparseTable(options, usable_place(place)))

    def _adopt(self, table: SparseTable) -> None:
        self._table = table
        self._options = table.options
        self._calls = Calls(table.rows.place)
        self._history = stored.History(table)

    @classmethod
    def from_export(cls, data: Tree, **options: Any) -> Transfer["MapTensor"]:
        """Start to make a table that holds exported data.

        Args:
            data: What ``update`` takes. Its arrays give the dtypes and the shape of a row.
            **options: Other arguments of ``MapTensor``.

        Returns:
            A transfer that gives the new table.

        Raises:
            TypeError: ``data`` is not three arrays.
            MismatchError: The arrays do not fit each other or the options.

        Example:
            >>> twin = at.MapTensor.from_export(table.export().result()).result()
        """
        arrays = exported_arrays(data)
        keys, values, _ = capture_arrays(CallerStreams(), **arrays).regions
        if len(values.shape) < len(keys.shape):
            raise MismatchError(f"values have shape {values.shape}, which has no row for each of {keys.shape} keys")
        row_shape = values.shape[len(keys.shape) :]
        options = {"key_dtype": keys.dtype, "value_dtype": values.dtype, "value_shape": row_shape, **options}
        new = cls(**options)
        return new._update("from_export", arrays, new)

    @property
    def key_dtype(self) -> np.dtype[Any]:
        """The type of the keys, as a NumPy dtype."""
        return self._options.key_dtype.numpy

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """The type of the rows' elements, as a NumPy dtype."""
        return self._options.value_dtype.numpy

    @property
    def value_shape(self) -> Shape:
        """The shape of one row."""
        return self._options.value_shape

    @property
    def shape(self) -> Shape:
        """The shape ``(-1, *value_shape)``, in which -1 stands for the changing number of keys."""
        return (-1, *self.value_shape)

    @property
    def place(self) -> Place:
        """Where the rows live."""
        return self._table.rows.place

    def __len__(self) -> int:
        """Return the number of keys that have a row, after the calls that have ended so far."""
        return self._table.live.count

    def __repr__(self) -> str:
        options = self._options
        return (
            f"<MapTensor of {len(self)} keys, {options.key_dtype.name} -> {options.value_dtype.name}"
            f"{list(options.value_shape)}, on {self.place}, default_value={options.default_value!r}, "
            f"permit_filter_value={options.permit_filter_value}, evict_filter_value={options.evict_filter_value}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MapTensor cannot be pickled or copied; use save and load, or export and from_export")

    def get(
        self, keys: Array, insert_default_value: bool = True, *, place: PlaceLike = None, framework: str | None = None
    ) -> Transfer[Any]:
        """Start to look up the rows of some keys. A key that has no row gets its default one.

        Args:
            keys: An array of integers of any shape, or Python integers.
            insert_default_value: Whether to store the default rows of the keys that the permit filter admits.
            place: Where the result goes. The default is the table's place.
            framework: The kind of array to give. The default is the keys' kind, if that can live on the place.

        Returns:
            A transfer that gives a new array of shape ``keys.shape + value_shape``.

        Raises:
            TypeError: ``keys`` is neither an array nor integers.
            MismatchError: The keys' dtype does not fit in ``key_dtype``.

        Example:
            >>> rows = table.get(np.array([3, 5])).result()
        """
        options = self._options
        streams = CallerStreams()
        inputs = capture_batch(options, streams, keys)
        target = self.place if place is None else usable_place(place)
        results = Results(target, framework, streams)
        kind = results.choose(target, options.value_dtype, inputs.frameworks[KEYS], "the rows")
        shape = inputs.regions[KEYS].shape + options.value_shape
        insert = bool(insert_default_value)

        async def work(pipeline: Pipeline) -> Any:
            wanted = await fetch_keys(pipeline, inputs)
            await inputs.sources.all_read(pipeline)
            rows = results.allocate_all([kind], [target], [shape], [options.value_dtype], {})
            pipeline.events += results.events()
            await self._table.get(pipeline, wanted, as_block(rows[0], len(wanted)), insert=insert)
            if kind.finishes_late:
                return await call(unbounded, lambda: kind.finish_all(rows, [None])[0])
            return kind.finish_all(rows, [None])[0]

        return self._start_batch("get", work, inputs, streams)

    def put(self, keys: Array, values: Array) -> Transfer[None]:
        """Start to store a row for each key. Keys that the permit filter has not admitted yet are skipped.

        Leave both arrays unchanged until the transfer's ``released`` is done.

        Args:
            keys: As in ``get``. If a key is repeated, its last row wins.
            values: An array of ``value_dtype``, with shape ``keys.shape + value_shape``.

        Raises:
            TypeError: An argument is not an array.
            MismatchError: A dtype or the shape does not fit the table.

        Example:
            >>> table.put([3], np.ones((1, *table.value_shape), table.value_dtype)).result()
        """
        streams = CallerStreams()
        inputs = capture_batch(self._options, streams, keys, values=values)

        async def work(pipeline: Pipeline) -> None:
            await self._table.put(pipeline, (await fetch_keys(pipeline, inputs)), inputs.regions[VALUES])

        return self._start_batch("put", work, inputs, streams)

    def erase(self, keys: Array) -> Transfer[None]:
        """Start to remove the rows of some keys, and their counts in the permit filter.

        Args:
            keys: As in ``get``. Absent keys are ignored.

        Raises:
            TypeError: ``keys`` is neither an array nor integers.
            MismatchError: The keys' dtype does not fit in ``key_dtype``.

        Example:
            >>> table.erase([3, 5]).result()
        """
        streams = CallerStreams()
        inputs = capture_batch(self._options, streams, keys)

        async def work(pipeline: Pipeline) -> None:
            erased = await fetch_keys(pipeline, inputs)
            await inputs.sources.all_read(pipeline)
            await self._table.erase(pipeline, erased)

        return self._start_batch("erase", work, inputs, streams)

    def update(self, data: Tree) -> Transfer[None]:
        """Start to merge exported data into the table.

        Its live keys are stored as unchanged, whatever the permit filter says, and its erased keys are removed.

        Args:
            data: An ``ExportData``, or a tuple or dict of ``keys``, ``values`` and ``statuses``.

        Raises:
            TypeError: ``data`` is not three arrays.
            MismatchError: A dtype or a shape does not fit the table.
            ValueError: A status is not from 0 to 3. Statuses that cannot be checked at once fail the transfer instead.

        Example:
            >>> replica = at.MapTensor(table.key_dtype, table.value_dtype, table.value_shape)
            >>> replica.update(table.export(incremental=True).result()).result()
        """
        return self._update("update", exported_arrays(data), None)

    def _update(self, name: str, arrays: dict[str, Any], result: T) -> Transfer[T]:
        streams = CallerStreams()
        inputs = capture_batch(self._options, streams, **arrays)

        async def work(pipeline: Pipeline) -> T:
            statuses = await fetch_statuses(pipeline, inputs)
            keys = await fetch_keys(pipeline, inputs)
            await self._table.update(pipeline, keys, inputs.regions[VALUES], statuses)
            return result

        return self._start_batch(name, work, inputs, streams)

    def evict(self) -> Transfer[int]:
        """Start to erase the keys that have expired. Every export does this first.

        Returns:
            A transfer that gives the number of keys erased.

        Example:
            >>> erased = table.evict().result()
        """
        return self._start("evict", self._table.evict)

    def reserve(self, n: int) -> Transfer[None]:
        """Start to make room, so that the table need not grow until it has ``n`` keys.

        Args:
            n: The number of keys in all.

        Raises:
            TypeError: ``n`` is not a whole number.
            ValueError: ``n`` is negative.

        Example:
            >>> table.reserve(10_000).result()
        """
        return self._start("reserve", partial(self._table.reserve, count=whole_number("n", n, least=0)))

    def export(self, incremental: bool = False) -> Transfer[ExportData]:
        """Start to copy the table, or its changes, to the host.

        Afterwards every key counts as unchanged, unless the export failed or was cancelled.

        Args:
            incremental: Whether to give only the keys that were modified or erased since the last export.

        Returns:
            A transfer that gives an ``ExportData``.

        Example:
            >>> keys, values, statuses = table.export(incremental=True).result()
        """
        job = WholeExport(self._table, self._calls)
        return self._calls.start(job, partial(job.run, self._table, bool(incremental)))

    def export_slices(self, incremental: bool = False, *, rows: int) -> Slices:
        """Export as ``export`` does, but a slice at a time.

        All slices show the table as it is at this call, while other calls go on. The statuses are reset when the last
        slice is handed over, so stopping before it loses no change.

        Args:
            incremental: As in ``export``.
            rows: The most keys in one slice.

        Returns:
            An iterator for ``async for`` or ``for``. It gives an ``ExportData`` and whether that is the last one.

        Raises:
            TypeError: ``rows`` is not a whole number.
            ValueError: ``rows`` is less than 1.

        Example:
            >>> sizes = [len(data.keys) for data, last in table.export_slices(rows=1000)]
        """
        return Slices(self._table, self._calls, bool(incremental), whole_number("rows", rows, least=1))

    def keys(self) -> Transfer[npt.NDArray[Any]]:
        """Return a transfer that gives the keys that have a row, in the order of ``values`` and ``statuses``."""
        live = self._table.live
        return self._compute("keys", lambda: live["keys"][live.used()].astype(self.key_dtype, copy=False))

    def values(self) -> Transfer[npt.NDArray[Any]]:
        """Return a transfer that gives a copy of all the rows as a NumPy array, in the order of ``keys``."""
        table = self._table

        async def work(pipeline: Pipeline) -> npt.NDArray[Any]:
            values = table.new_values(table.live.count)
            await table.read(pipeline, table.live.used(), values)
            return values

        return self._start("values", work)

    def statuses(self) -> Transfer[npt.NDArray[np.int32]]:
        """Return a transfer that gives 0 for each key that is unchanged since the last export, and 1 for the others."""
        table = self._table
        modified = np.int32(MODIFIED)
        unchanged = np.int32(UNCHANGED)
        return self._compute("statuses", lambda: np.where(table.is_modified()[table.live.used()], modified, unchanged))

    def _start(self, name: str, work: Work[T]) -> Transfer[T]:
        return self._calls.start(_job_for(name), work)

    def _compute(self, name: str, function: Callable[[], T]) -> Transfer[T]:
        return self._calls.start(_job_for(name), lambda _: call(unbounded, function), brief=True)

    def _start_batch(self, name: str, work: Work[T], inputs: Captured, streams: CallerStreams) -> Transfer[T]:
        brief = inputs.regions[KEYS].size * (_COST_OF_A_KEY + self._options.row_bytes) <= _BRIEF_BYTES
        return self._calls.start(_job_for(name), work, inputs, streams, brief=brief)

    # The members below, and `_stored_type`, are for saving and loading.

    def _stored_state(self, previous: Future[Mapping[str, Any]] | None = None) -> Transfer[dict[str, Any]]:
        async def work(pipeline: Pipeline) -> dict[str, Any]:
            if previous is not None:
                await pipeline.job.until(previous)
            return await self._history.state(pipeline, {} if previous is None else previous.result())

        return self._start("snapshot", work)

    @classmethod
    def _from_stored_state(cls, state: Mapping[str, Any], place: PlaceLike, from_peer: bool = False) -> "MapTensor":
        """Blocks, so not on a loop's thread."""
        table, rows = stored.rebuilt(state, usable_place(place))
        if from_peer and stored.is_mostly_gaps(table, rows):
            rows = stored.close_gaps(table, rows)
        new = cls.__new__(cls)
        new._adopt(table)
        new._start("restore", partial(stored.write_rows, table, rows)).result()
        return new


def _job_for(method: str) -> Job[Any]:
    name = f"MapTensor.{method}"
    return Job(name, kind=name)
