"""The requests, responses and WebSockets of web libraries as streams, and `iter_bytes` as a body."""

import asyncio
import gc
import io
from contextlib import aclosing, asynccontextmanager

import aiohttp
import aiohttp.web
import httpx
import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocket

import asynctensor as at
from asynctensor.integrations.asgi import TensorResponse

TREE = {"x": np.arange(700_000, dtype=np.float32), "id": 7}


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


def assert_is_tree(found):
    assert found["id"] == 7
    np.testing.assert_array_equal(found["x"], TREE["x"], strict=True)


@asynccontextmanager
async def aiohttp_server():
    """Gives its URL, and the address that each request came from."""
    peers = []

    async def echo(request):
        peers.append(request.transport.get_extra_info("peername"))
        body = b"".join([part async for part in at.iter_bytes(await at.receive(request))])
        return aiohttp.web.Response(body=body)

    async def twice(request):
        await (response := aiohttp.web.StreamResponse()).prepare(request)
        await at.send(response, TREE)
        await at.send(response, TREE)
        return response

    async def socket(request):
        await (ws := aiohttp.web.WebSocketResponse()).prepare(request)
        await at.send(ws, await at.receive(ws))
        return ws

    app = aiohttp.web.Application()
    app.add_routes([aiohttp.web.post("/", echo), aiohttp.web.get("/twice", twice), aiohttp.web.get("/ws", socket)])
    await (runner := aiohttp.web.AppRunner(app)).setup()
    try:
        await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", peers
    finally:
        await runner.cleanup()


@pytest.mark.asyncio
async def test_httpx_streams_both_ways_and_keeps_its_connection():
    async with aiohttp_server() as (url, peers), httpx.AsyncClient(base_url=url, trust_env=False) as client:
        for _ in range(2):
            async with client.stream("POST", "/", content=at.iter_bytes(TREE, checksum=True)) as response:
                assert_is_tree(await at.receive(response))
        assert peers[0] == peers[1]
        response = await client.get("/twice")
        assert_is_tree(await at.receive(response))
        assert_is_tree(await at.receive(response))
        with pytest.raises(EOFError):
            await at.receive(response)
        with pytest.raises(OSError, match="HTTP status 404"):
            await at.receive(await client.get("/nothing"))
        for wrong in (client, response, response.request):
            with pytest.raises(TypeError, match=r"at\.iter_bytes"):
                await at.send(wrong, TREE)
    assert_is_tree(await at.receive(httpx.Request("POST", url, content=at.iter_bytes(TREE))))
    with pytest.raises(TypeError, match="AsyncClient"):
        await at.receive(httpx.Response(200, content=iter([b"x"])))


@pytest.mark.asyncio
async def test_aiohttp_streams_both_ways():
    async with aiohttp_server() as (url, _), aiohttp.ClientSession(url) as session:
        async with session.post("/", data=at.iter_bytes(TREE)) as response:
            assert_is_tree(await at.receive(response))
        async with session.get("/nothing") as response:
            with pytest.raises(OSError, match="HTTP status 404"):
                await at.receive(response)
        async with session.ws_connect("/ws") as socket:
            await at.send(socket, TREE)
            assert_is_tree(await at.receive(socket))
            with pytest.raises(EOFError):
                await at.receive(socket)


def test_starlette_requests_and_websockets():

    async def post(request):
        with pytest.raises(TypeError, match="TensorResponse"):
            await at.send(request, TREE)
        return TensorResponse(await at.receive(request))

    async def echo(socket):
        await socket.accept()
        for _ in range(2):
            await at.send(socket, await at.receive(socket))

    at.save(small := {"x": np.ones(3)}, file := io.BytesIO()).result()
    message = file.getvalue()
    client = TestClient(Starlette(routes=[Route("/", post, methods=["POST"]), WebSocketRoute("/ws", echo)]))
    np.testing.assert_array_equal(at.load(client.post("/", content=message).content).result()["x"], small["x"])
    with client.websocket_connect("/ws") as socket:
        socket.send_bytes(message + message[:50])  # frames need not be messages
        socket.send_bytes(message[50:])
        for _ in range(2):
            np.testing.assert_array_equal(at.load(socket.receive_bytes()).result()["x"], small["x"])


@pytest.mark.asyncio
async def test_a_websocket_survives_a_timeout_and_ends_as_a_stream_does():
    arriving = asyncio.Queue()
    arriving.put_nowait({"type": "websocket.connect"})

    async def loop_back(message):
        if message["type"] == "websocket.send":
            arriving.put_nowait({"type": "websocket.receive", "bytes": message["bytes"]})

    await (socket := WebSocket({"type": "websocket"}, arriving.get, loop_back)).accept()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(at.receive(socket), 0.01)
    await at.send(socket, TREE)
    assert_is_tree(await at.receive(socket))
    arriving.put_nowait({"type": "websocket.receive", "text": "hello"})
    with pytest.raises(TypeError, match="gave 'hello', but tensors come in binary frames"):
        await at.receive(socket)
    arriving.put_nowait({"type": "websocket.disconnect", "code": 1000})
    with pytest.raises(EOFError):
        await at.receive(socket)


@pytest.mark.anyio
async def test_iter_bytes_gives_what_send_writes(device):
    tree = await at.tensor_copy(TREE, device)
    await at.send(file := io.BytesIO(), tree, dtype="float16", checksum=True)
    parts = [part async for part in at.iter_bytes(tree, dtype="float16", checksum=True)]
    assert {type(part) for part in parts} == {bytes}
    assert b"".join(parts) == file.getvalue()
    with pytest.raises(TypeError):
        at.iter_bytes({"x": object()})


@pytest.mark.asyncio
async def test_an_iterator_that_is_left_lets_go_of_its_arrays():
    array = np.zeros(1 << 20)
    unused, dropped = at.iter_bytes(array), at.iter_bytes(array)
    async with aclosing(at.iter_bytes(array)) as closed:
        await anext(closed)
    assert at.statistics().transfers_in_flight == 0
    await anext(dropped)
    del dropped
    gc.collect()
    await asyncio.wait_for(at.tensor_copy(np.ones(1 << 20), out=array), 20)
    assert array.all()
    await unused.aclose()


@pytest.mark.asyncio
async def test_both_streams_of_grpc_keep_what_follows_a_message():
    grpc = pytest.importorskip("grpc")
    arrays = [np.arange(3), np.arange(700_000), np.arange(5)]

    async def reframed(trees):
        data = b"".join(map(at.dumps, trees))
        for start in range(0, len(data), 100_003):
            yield data[start : start + 100_003]

    async def double(requests, context):
        async for part in reframed([2 * await at.receive(requests) for _ in arrays]):
            yield part

    server = grpc.aio.server()
    methods = {"Run": grpc.stream_stream_rpc_method_handler(double)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Model", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.stream_stream("/Model/Run")(reframed(arrays), timeout=30)
            for array in arrays:
                np.testing.assert_array_equal(await at.receive(call), 2 * array)
            with pytest.raises(EOFError):
                await at.receive(call)
    finally:
        await server.stop(0)
