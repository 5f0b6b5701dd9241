"""Tensors as the bodies of requests and responses, in Starlette and FastAPI. A body is a safetensors file."""

from collections.abc import Mapping
from contextlib import aclosing, suppress

import anyio
import anyio.lowlevel
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from asynctensor._errors import FormatError, MismatchError, TransferCancelled
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._io.messages.counting import Call
from asynctensor._io.messages.encode import Encoded, prepare
from asynctensor._io.messages.expect import Expect, checked_specs
from asynctensor._io.messages.incoming import Message
from asynctensor._io.messages.limit import OverMaxBytes
from asynctensor._io.messages.outgoing import start_sending
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.settings import MIB
from asynctensor._stores.stream.adapters import reader_for_one_message
from asynctensor._stores.stream.pump import StreamSink, StreamSource
from asynctensor._types import DTypeLike, PlaceLike, Tree

__all__ = ["TensorResponse", "read_tensors"]

_MOST_SENT_AT_ONCE = 2 * MIB  # a stalled client holds twice this, with the server's copy


class TensorResponse(Response):
    """A response that streams an array or a tree from wherever it lives, with a ``Content-Length``.

    Leave arrays of more than 1 MiB in all unchanged until the response has been sent. A client that disconnects cancels
    the transfer.

    Args:
        tree: An array, or a tree of arrays.
        status_code: The HTTP status.
        headers: More HTTP headers.
        media_type: The content type, by default ``application/octet-stream``.
        background: A task to run once the response has been sent.
        dtype: A dtype to cast to, as in ``send``.
        checksum: Whether to add checksums, as in ``send``.

    Raises:
        TypeError: The tree holds a value that cannot be sent.

    Example:
        >>> async def weights(request):
        ...     return TensorResponse({"bias": np.zeros(4)})
    """

    media_type = "application/octet-stream"

    def __init__(
        self,
        tree: Tree,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
        background: BackgroundTask | None = None,
        *,
        dtype: DTypeLike = None,
        checksum: bool = False,
    ) -> None:
        self._message = prepare(tree, dtype, checksum, _MOST_SENT_AT_ONCE)
        self._checksum = checksum
        self.status_code = status_code
        self.background = background
        self.media_type = media_type or self.media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the response. The server calls this with ASGI's three arguments."""
        body = _ResponseBody(self, send, headers_only=scope.get("method") == "HEAD")
        with suppress(_SendNoMore), Call("send", "the send of a response") as call:
            if isinstance(self._message, Encoded):
                body.size = len(self._message.data)
                await body.send_all(self._message.data)
                call.sent(self._message.tensor_bytes, StreamSink.route)
            else:
                await self._stream(self._message, call, body, receive)
        if self.background is not None:
            await self.background()

    async def _stream(self, payload: CapturedPayload, call: Call, body: "_ResponseBody", receive: Receive) -> None:
        failures = []  # raised outside the task group, which would wrap them
        async with anyio.create_task_group() as group:
            # Some servers tell of a disconnection only here, and go on taking the body.
            group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope)
            try:
                sink = _BodySink(body)
                job = call.new_job()
                start_sending(job, sink, payload, checksum=self._checksum)
                await sink.pump(job)
            except Exception as error:
                failures.append(error)
            group.cancel_scope.cancel()
        if failures:
            raise failures.pop()


class _SendNoMore(TransferCancelled):
    """The client has gone, or asked only for the headers."""


class _ResponseBody:
    """A byte stream. The status leaves with the first bytes, so a failure before them can still be a 500."""

    size: int  # it is set before the first bytes are sent

    def __init__(self, response: Response, send: Send, *, headers_only: bool) -> None:
        self._status = response.status_code
        self._headers = response.raw_headers
        self._send = send
        self._headers_only = headers_only
        self._sent = 0

    async def send_all(self, data: bytes) -> None:
        try:
            if not self._sent:
                headers = [each for each in self._headers if each[0] != b"content-length"]
                headers.append((b"content-length", b"%d" % self.size))
                await self._send({"type": "http.response.start", "status": self._status, "headers": headers})
            if self._headers_only:
                await self._send({"type": "http.response.body", "body": b""})
                raise _SendNoMore
            self._sent += len(data)
            await self._send({"type": "http.response.body", "body": data, "more_body": self._sent < self.size})
        except OSError:
            raise _SendNoMore from None


class _BodySink(StreamSink):
    """It tells the body its size, which only the job can work out."""

    def __init__(self, body: _ResponseBody) -> None:
        super().__init__(body)
        self._body = body

    def announce(self, size: int) -> None:
        super().announce(size)
        self._body.size = size


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        await anyio.lowlevel.checkpoint()
    scope.cancel()


class _ClientLeft(HTTPException, ClientDisconnect):
    """Starlette's usual exception, which as an HTTPException ends the request without a traceback in the log."""


async def read_tensors(
    request: Request,
    place: PlaceLike = "cpu",
    max_bytes: int | str | None = None,
    *,
    expect: Expect = None,
    framework: str | None = None,
    out: Tree = None,
    like: Tree = None,
    dtype: DTypeLike = None,
    cast: bool = False,
) -> Tree:
    """Read a request's body, which is a safetensors file, onto a place as it arrives.

    Args:
        request: The Starlette or FastAPI request.
        place: Where the arrays go.
        max_bytes: The largest body to accept, as in ``receive``.
        expect: What the client must send. By default that is a flat dict of arrays, or a tree that fits ``out`` or
            ``like``. A mapping such as ``{"ids": ((None, 128), "int64")}`` also fixes the names, shapes and dtypes,
            where ``None`` allows any length. ``"any"`` accepts any tree, and keeps its ties and dim orders.
        framework: The kind of array to give, as in ``receive``.
        out: Existing arrays to fill, as in ``receive``.
        like: A template, as in ``receive``.
        dtype: A floating-point dtype to cast the floating-point arrays to.
        cast: Whether to cast to the dtypes of ``out`` or ``like``.

    Returns:
        The tensors that the client sent, by default as a dict of separate arrays in C order.

    Raises:
        HTTPException: With status 413 for a body over ``max_bytes``, and 400 for one that is malformed, is cut short or
            does not fit ``expect``, ``out`` or ``like``. The application turns it into a response.

    Example:
        >>> async def echo(request):
        ...     return TensorResponse(await read_tensors(request, max_bytes=1 << 20))
    """
    options = ReadOptions(
        place, framework, out=out, like=like, dtype=dtype, cast=cast, offered=("cast",), from_peer=True
    )
    specs = checked_specs(expect)
    flat = specs is not None or (expect is None and _allows_flat_dict(out) and _allows_flat_dict(like))
    async with aclosing(request.stream()) as body:
        source = StreamSource(body, reader_for_one_message(body, "the request's body"))
        message = Message(source, options, max_bytes, flat=flat, specs=specs)
        try:
            with Call("receive", "the receive from the request's body") as call:
                if (length := request.headers.get("content-length", "")).isdecimal():
                    message.check_length(int(length))
                tree = await message.read(call)
                if not await source.has_ended():
                    raise FormatError(f"the request's body goes on after its last tensor, at byte {source.size}")
        except ClientDisconnect:
            raise _ClientLeft(400, "the client disconnected") from None
        except EOFError:
            raise HTTPException(400, "the request's body is empty; it should be a safetensors file") from None
        except OverMaxBytes as error:
            raise HTTPException(413, str(error)) from error
        except (FormatError, MismatchError, TypeError) as error:  # the last for a dtype that the framework lacks
            raise HTTPException(400, f"{error}{_advice(request)}") from error
    return tree


def _allows_flat_dict(template: Tree) -> bool:
    """False where the handler asks for another tree, through `out` or `like`."""
    if template is None:
        return True
    return isinstance(template, Mapping) and all(type(key) is str and is_array(each) for key, each in template.items())


def _advice(request: Request) -> str:
    """The type is not demanded, since clients seldom set it, but it explains the commonest mistakes."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind in ("application/json", "multipart/form-data"):
        return f"; it was sent as {kind}, but the body itself must be a safetensors file"
    return ""
