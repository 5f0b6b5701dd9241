"""The first rank's part in saving a step of many ranks. All of it blocks."""

from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Commit, least_sizes_of_ranks
from asynctensor._formats.checkpoint import dcp_note
from asynctensor._formats.checkpoint.dcp_metadata import Contents


class DistributedSave:
    """Call `begin`, then `prepare_commit` just before DCP's commit, and then `finish` or `abandon`."""

    def __init__(self, keeper: StepKeeper, step: int, metrics: dict[str, float]) -> None:
        self._keeper = keeper
        self._step = step
        self._metrics = metrics
        self._serial = 0
        self._sizes: dict[str, int] = {}
        self._commit: Commit | None = None  # once it may take place

    def begin(self) -> None:
        self._keeper.open(None, self._step)
        self._serial = self._keeper.begin(self._step)
        self._keeper.clear_leftovers()

    def prepare_commit(self, contents: Contents) -> None:
        note = dcp_note.name_for(self._serial, contents.save_id)
        self._keeper.lock.check()
        self._keeper.root.folder(self._step).child(note).write_bytes(dcp_note.encode(self._metrics), durable=True)
        self._sizes = least_sizes_of_ranks(contents)
        self._commit = Commit(self._serial, self._step, is_distributed=True, note=note)

    def finish(self) -> None:
        assert self._commit is not None
        self._keeper.confirm(self._commit, self._sizes)
        self._keeper.retire(self._commit, self._sizes, self._metrics)

    def abandon(self) -> None:
        self._keeper.abandon(self._step, is_committing=self._commit is not None)
