"""Hand an export to the caller, whole or in slices, so that no change is lost if it does not arrive."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self, final

from asynctensor._engine.pipeline import Pipeline
from asynctensor._runtime.job import Job
from asynctensor._runtime.transfer import Transfer
from asynctensor._sparse.calls import Calls
from asynctensor._sparse.export import ExportData, Snapshot
from asynctensor._sparse.index import Keys
from asynctensor._sparse.table import SparseTable


class WholeExport(Job[ExportData]):
    """It resets the statuses itself, as the next call must see that.

    A task can be cancelled after that and before it wakes with the data. So a cancellation that comes
    before the data is collected marks those keys again.
    """

    def __init__(self, table: SparseTable, calls: Calls) -> None:
        super().__init__("MapTensor.export", kind="MapTensor.export")
        self._table: SparseTable | None = table  # until it is settled whether the data arrived
        self._calls = calls
        self._reset_keys: list[tuple[Keys, bool]] = []  # the arguments of `mark_unexported`

    async def run(self, table: SparseTable, incremental: bool, pipeline: Pipeline) -> ExportData:
        reset_keys = self._reset_keys
        snapshot = Snapshot(table, incremental)
        data = await snapshot.read(pipeline, 0, snapshot.length)
        table.mark_exported(await snapshot.end_period(pipeline))
        reset_keys.append((snapshot.changed_keys, snapshot.had_unnoted_erasures))
        return data

    def cancel(self) -> bool:
        was_running = super().cancel()
        table = self._table
        self._table = None
        if table is not None and (was_running or self._reset_keys):
            self._calls.start(
                Job("MapTensor.export's undoing", kind="undoing"), partial(_undo, table, self._reset_keys)
            )
        return was_running

    def collect(self) -> ExportData:
        self._table = None
        self._reset_keys = []
        return super().collect()


async def _undo(table: SparseTable, reset_keys: list[tuple[Keys, bool]], pipeline: Pipeline) -> None:
    while reset_keys:
        await table.mark_unexported(*reset_keys.pop())


@final
class Slices:
    """Gives ``(data, last)`` to ``async for`` or ``for``. Handing over the last slice resets the statuses."""

    def __init__(self, table: SparseTable, calls: Calls, incremental: bool, rows: int) -> None:
        self._table = table
        self._calls = calls
        self._rows = rows
        self._reading = threading.Lock()
        # Only this holds the snapshot, so dropping this stops the table from setting rows aside.
        self._opening: Transfer[tuple[Snapshot, int]] | None = calls.start(
            Job("MapTensor.export_slices", kind="MapTensor.export_slices"), partial(_open, table, incremental)
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[ExportData, bool]:
        if self._opening is None:
            raise StopAsyncIteration
        with self._one_reader():
            snapshot, period = await self._opening.shielded()
            return self._delivered(snapshot, period, await self._read(snapshot))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[ExportData, bool]:
        if self._opening is None:
            raise StopIteration
        with self._one_reader():
            snapshot, period = self._opening.result()
            return self._delivered(snapshot, period, self._read(snapshot).result())

    def close(self) -> None:
        """Abandon the export, and free what was set aside for it."""
        self._opening = None

    async def aclose(self) -> None:
        self.close()

    @contextmanager
    def _one_reader(self) -> Iterator[None]:
        """Two at once would get the same slice, and the one after it would be skipped."""
        if not self._reading.acquire(blocking=False):
            raise RuntimeError("another task or thread is waiting for a slice of this export; read them one at a time")
        try:
            yield
        finally:
            self._reading.release()

    def _read(self, snapshot: Snapshot) -> Transfer[ExportData]:
        work = partial(snapshot.read, start=snapshot.delivered, stop=snapshot.delivered + self._rows)
        return self._calls.start(Job("a slice of MapTensor.export_slices", kind="slice"), work)

    def _delivered(self, snapshot: Snapshot, period: int, data: ExportData) -> tuple[ExportData, bool]:
        snapshot.delivered += len(data.keys)
        last = snapshot.delivered == snapshot.length
        if last:
            # Not awaited, or a cancellation could reset the statuses and withhold the slice. Later calls come after it.
            self.close()
            self._calls.start(
                Job("the end of MapTensor.export_slices", kind="end"), partial(_finish, self._table, period)
            )
        return data, last


async def _open(table: SparseTable, incremental: bool, pipeline: Pipeline) -> tuple[Snapshot, int]:
    snapshot = Snapshot(table, incremental)
    period = await snapshot.end_period(pipeline)
    table.readers.add(snapshot)
    return snapshot, period


async def _finish(table: SparseTable, period: int, pipeline: Pipeline) -> None:
    table.mark_exported(period)
