"""The device work of one chunk in one direction: queued together, and waited for with one event."""

from collections.abc import Iterable

from asynctensor._devices.backend import Direction, device_errors
from asynctensor._devices.channels import Channel, ChannelName, Event, order_after, record_event
from asynctensor._devices.place import Place
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor._errors import DeviceError
from asynctensor._runtime import tracing
from asynctensor._runtime.future import Future
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import owed_tasks_put_off
from asynctensor._stores.base import Halted


class Batch(DeviceWork):
    """It goes to the channel of its direction, unless `bulk` names another."""

    def __init__(self, pipeline: Pipeline, place: Place, direction: Direction, bulk: ChannelName | None = None) -> None:
        self._pipeline = pipeline
        self._channel: Channel = pipeline.channel(place, bulk or direction)
        super().__init__(self._channel.backend, place, self._channel.stream, direction)
        self._failure: BaseException | None = None
        self.queued = False

    async def start(self) -> Future[None]:
        """Queue the work. The future is done when the device has stopped, and only then may buffers be let go."""
        semaphore = self._channel.semaphore
        if semaphore is not None and not (await semaphore.enter(unless=self._pipeline.halt)):
            raise Halted
        stopped = self.start_at_once()
        if semaphore is not None:
            stopped.add_callback(semaphore.leave)
        return stopped

    def start_at_once(self, after: Iterable[Event] = ()) -> Future[None]:
        """As `start`, however much is queued already."""
        channel = self._channel
        began = tracing.now()
        with owed_tasks_put_off(), channel.lock:
            try:
                with device_errors(channel.place, "queue a copy"):
                    self._follow(after)
                    self.queue()
            except BaseException as error:
                self._failure = error  # part of it may be queued, so it is waited for all the same
            event = self._record()
            if event is not None:
                self._pipeline.last_events[channel] = event
            self.queued = self._failure is None
            return submit(channel.waiter, self._wait, event, began)

    def _follow(self, others: Iterable[Event]) -> None:
        channel = self._channel
        pipeline = self._pipeline
        events = pipeline.events[pipeline.ordered.get(channel, 0) :]
        order_after(channel.place, channel.stream, [*events, *others], self._backend)
        pipeline.ordered[channel] = pipeline.ordered.get(channel, 0) + len(events)

    def _record(self) -> Event | None:
        for _ in range(2):  # a device that cannot record at all has stopped
            try:
                return record_event(self._channel.place, self._stream, self._backend)
            except DeviceError as error:
                self._failure = self._failure or error
        return None

    def _wait(self, event: Event | None, began: int) -> None:
        """On the channel's waiter thread."""
        try:
            if event is not None:
                event.synchronize()
        finally:
            self._others = []
            self._kept = []
        channel = self._channel
        tracing.record(self._direction, began, track=f"{channel.place} {channel.name}", bytes=self._nbytes)
        failure = self._failure
        self._failure = None
        if failure is not None:
            raise failure
