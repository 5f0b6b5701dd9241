"""`TensorResponse` and `read_tensors`: in Starlette and FastAPI under uvicorn, and called directly on every loop."""

import logging
import socket
import threading
from collections import Counter, OrderedDict
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import httpx
import numpy as np
import pytest
import safetensors.numpy
import uvicorn
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request

import asynctensor as at
from asynctensor.integrations.asgi import TensorResponse, read_tensors
from tests.support import MIB, assert_same, eventually, noise, pattern

TREE = {"a": pattern((1100, 1000)), "b": noise(3)}
BODY = safetensors.numpy.save(TREE)
ENDLESS = np.broadcast_to(np.zeros(MIB, "uint8"), (100_000, MIB))


async def echo(request: Request):
    limit = request.query_params.get("max_bytes")
    return TensorResponse(await read_tensors(request, request.query_params.get("place", "cpu"), limit and int(limit)))


async def into(request: Request):
    return TensorResponse(await read_tensors(request, out={"w": np.zeros(4, "uint8")}))


async def endless(request: Request):
    return TensorResponse(ENDLESS)


async def custom(request: Request):
    response = TensorResponse({"w": pattern(4), "step": 3}, 201, {"x-run": "7"}, dtype="float16", checksum=True)
    response.set_cookie("seen", "yes")
    return response


async def broken(request: Request):
    source = await at.tensor_copy(noise(100), "sim:0")
    request.app.state.sim.fail()
    return TensorResponse(source)


def make_app(kind):
    app = Starlette() if kind == "starlette" else FastAPI()
    for route in (echo, into, endless, custom, broken):
        add = app.add_route if kind == "starlette" else app.add_api_route
        add(f"/{route.__name__}", route, methods=["GET", "HEAD", "POST"])
    if kind == "fastapi with middleware":
        app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    return app


@contextmanager
def running(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join(20)


@pytest.fixture(scope="module", params=["starlette", "fastapi", "fastapi with middleware"])
def server(request):
    with running(app := make_app(request.param)) as address, httpx.Client(trust_env=False, timeout=30) as client:
        client.base_url = "http://{}:{}".format(*address)
        yield SimpleNamespace(app=app, address=address, client=client)


def in_flight():
    return at.statistics().transfers_in_flight


def errors_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_peer_needs_only_safetensors(server, place, chunked):
    content = (BODY[start : start + 100_003] for start in range(0, len(BODY), 100_003)) if chunked else BODY
    response = server.client.post("/echo", content=content, params={"place": place})
    assert (response.status_code, response.headers["content-type"]) == (200, "application/octet-stream")
    assert int(response.headers["content-length"]) == len(response.content)
    for name, array in safetensors.numpy.load(response.content).items():
        assert_same(array, TREE[name])


@pytest.mark.parametrize("content", [{"json": {"x": [1, 2]}}, {"files": {"file": safetensors.numpy.save({})}}])
def test_json_and_forms_are_told_what_to_send(server, content):
    response = server.client.post("/echo", **content)
    assert (response.status_code, "the body itself must be a safetensors file" in response.text) == (400, True)


def test_an_empty_tree(server):
    assert at.load(server.client.post("/echo", content=safetensors.numpy.save({})).content).result(20) == {}


def test_status_headers_and_options(server):
    response = server.client.get("/custom")
    assert (response.status_code, response.headers["x-run"], response.cookies["seen"]) == (201, "7", "yes")
    tree = at.load(response.content).result(20)
    assert (tree["step"], tree["w"].dtype) == (3, "float16")


def test_head_gives_the_length_without_reading_the_tensors(server):
    assert int(server.client.head("/endless").headers["content-length"]) > ENDLESS.size
    eventually(lambda: in_flight() == 0)


MALFORMED = {
    "empty": (b"", "is empty"),
    "text": (b"this is not a tensor", "not safetensors"),
    "json": (b'{"input": [1, 2, 3]}', "not safetensors"),
    "zeros": (bytes(100), "JSON"),
    "cut in the header": (BODY[:20], "cut short"),
    "cut in the data": (BODY[:-1], "cut short"),
    "too long": (BODY + b"\0", "goes on after"),
    "lone surrogate": (safetensors.numpy.save({"abcdef": noise(1)}).replace(b"abcdef", rb"\ud800"), "Unicode"),
    "unknown dtype": (BODY.replace(b'"F32"', b'"F33"', 1), "F33"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_body_gives_400(server, caplog, case):
    body, message = MALFORMED[case]
    response = server.client.post("/echo", content=body)
    assert (response.status_code, message in response.text, errors_in(caplog)) == (400, True, [])


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("limit", "status"), [(1000, 413), (4_400_002, 413), (4_400_003, 200)])
def test_an_oversized_body_gives_413(server, chunked, limit, status):
    response = server.client.post("/echo", content=iter([BODY]) if chunked else BODY, params={"max_bytes": limit})
    assert response.status_code == status


def test_413_comes_before_the_body_is_sent(server):
    with socket.create_connection(server.address, timeout=20) as peer:
        peer.sendall(b"POST /echo HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: 5000000000\r\n\r\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(("name", "size", "status"), [("w", 4, 200), ("w", 3, 400), ("v", 4, 400), ("w", 5, 413)])
def test_a_body_must_fit_out(server, name, size, status):
    assert server.client.post("/into", content=safetensors.numpy.save({name: noise(size)})).status_code == status


@pytest.mark.parametrize("direction", ["request", "response"])
def test_a_client_that_leaves_cancels_its_transfer(server, caplog, direction):
    eventually(lambda: in_flight() == 0)
    path, body = (b"echo", BODY) if direction == "request" else (b"endless", b"")
    with socket.create_connection(server.address, timeout=20) as peer:
        peer.sendall(b"POST /%s HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n" % (path, len(body)))
        peer.sendall(body[:MIB])
        eventually(lambda: in_flight() == 1)
        assert server.client.post("/echo", content=BODY).status_code == 200
    eventually(lambda: in_flight() == 0)
    assert (server.client.get("/custom").status_code, errors_in(caplog)) == (201, [])


def test_a_device_that_fails_before_the_first_byte_is_the_servers_error(server, sim):
    server.app.state.sim = sim
    assert server.client.get("/broken", headers={"connection": "close"}).status_code >= 500


def posted(body, **options):
    """What `read_tensors` gives for this body."""

    async def receive():
        return {"type": "http.request", "body": body}

    return anyio.run(partial(read_tensors, Request({"type": "http", "headers": []}, receive), **options))


@pytest.mark.parametrize("nbytes", [8, 5 * MIB])
class TestExpect:
    def test_only_a_flat_dict_is_accepted_unless_any_is(self, nbytes):
        x = noise(nbytes)
        for tree in (x, [x], {"x": {"y": x}}, {"x": x, "n": None}, {"x": "ab"}, {"x": [x]}, {3: x}, Counter(x=x)):
            before = at.statistics().failures.get("receive", 0)
            with pytest.raises(HTTPException, match=r"400: .* must be a dict of tensors"):
                posted(at.dumps(tree))
            assert at.statistics().failures["receive"] == before + 1
            assert type(posted(at.dumps(tree), expect="any")) is type(tree)

    def test_a_client_chooses_neither_the_dict_nor_ties_nor_dim_orders(self, nbytes):
        x = noise(nbytes).reshape(2, -1).T
        body = at.dumps(OrderedDict(a=x, b=x))
        tree = posted(body)
        assert (type(tree), tree["a"].flags.c_contiguous, np.shares_memory(*tree.values())) == (dict, True, False)
        assert_same(tree["b"], x)
        tree = posted(body, expect="any")
        assert tree["a"] is tree["b"]

    def test_names_shapes_and_dtypes(self, nbytes):
        x = noise(nbytes).reshape(-1, 4)
        expect = {"x": ((None, 4), "uint8")}
        assert_same(posted(at.dumps({"x": x}), expect=expect)["x"], x)
        for tree, message in [
            ({"y": x}, "lacks 'x', and has the unexpected 'y'"),
            ({"x": x, "y": noise(1)}, "has the unexpected 'y'"),
            ({"x": x.view("int8")}, r"is int8 of shape .* must be uint8 of shape \(None, 4\)"),
            ({"x": x.reshape(-1, 2)}, r", 2\), and must be"),
            ({"x": x.ravel()}, "must be"),
        ]:
            with pytest.raises(HTTPException, match=f"400: .*{message}"):
                posted(at.dumps(tree)[:-1], expect=expect)  # the header is enough to tell

    def test_out_and_like_may_ask_for_another_tree(self, nbytes):
        x = noise(nbytes)
        assert_same(posted(at.dumps(x), out=np.zeros_like(x)), x)
        assert_same(posted(at.dumps({"a": [x]}), like={"a": [x]})["a"][0], x)
        with pytest.raises(HTTPException, match="400"):
            posted(at.dumps({"x": x, "n": 3}), out={"x": np.zeros_like(x)})


@pytest.mark.parametrize("expect", ["all", {"x": "uint8"}, {"x": ((1.5,), "uint8")}, {"x": ((1,), "uint7")}])
def test_a_wrong_expect_is_the_handlers_mistake(expect):
    with pytest.raises(TypeError):
        posted(BODY, expect=expect)


def test_a_bad_leaf_raises_in_the_handler():
    with pytest.raises(TypeError, match="'x'"):
        TensorResponse({"x": object()})


@pytest.mark.anyio
class TestOnEveryLoop:
    @pytest.fixture
    def anyio_backend(self, every_loop):
        return every_loop

    async def test_a_round_trip(self, device):
        transport = httpx.ASGITransport(make_app("fastapi"))
        async with (
            httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client,
            client.stream("POST", "/echo", content=BODY, params={"place": device}) as response,
        ):
            assert_same((await at.receive(response.aiter_bytes()))["a"], TREE["a"])

    async def test_the_body_is_streamed_and_then_the_background_task_runs(self):
        messages = []

        async def send(message):
            messages.append(message)

        response = TensorResponse(TREE, background=BackgroundTask(messages.append, "background"))
        await response({"type": "http"}, anyio.sleep_forever, send)
        _, *bodies, last = messages
        assert [each["more_body"] for each in bodies] == [True] * (len(bodies) - 1) + [False]
        assert ({type(each["body"]) for each in bodies}, last) == ({bytes}, "background")
        assert max(len(each["body"]) for each in bodies) <= MIB

    async def test_a_server_that_tells_of_a_disconnection_by_raising(self):
        async def send(message):
            if message["type"] == "http.response.body":
                raise ConnectionResetError

        await TensorResponse(ENDLESS)({"type": "http"}, anyio.sleep_forever, send)
        assert in_flight() == 0

    async def test_the_handlers_own_mistake_is_not_blamed_on_the_client(self):
        with pytest.raises(at.PlaceError):
            await read_tensors(Request({"type": "http", "headers": []}), "moon")
