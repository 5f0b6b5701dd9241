"""What small messages and small tensors cost, by CPU time. Every server here is started on loopback.

python -m benchmarks.small_calls [echo] [server] [rows] [tensors]
"""

import argparse
import asyncio
import itertools
import multiprocessing
import socket
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial

import numpy as np
import safetensors.numpy
from fastapi import FastAPI, Request, Response

import asynctensor as at
from asynctensor.integrations.asgi import TensorResponse, read_tensors
from benchmarks.measure import KIB, MIB, judge_parts, target

SPAWN = multiprocessing.get_context("spawn")
CLIENTS = 8

app = FastAPI()


@app.post("/ours")
async def ours(request: Request):
    return TensorResponse(await read_tensors(request))


@app.post("/theirs")
async def theirs(request: Request):
    return Response(safetensors.numpy.save(safetensors.numpy.load(await request.body())))


@app.post("/cpu")
async def cpu_seconds():
    return time.process_time()


def request_of(nbytes):
    count = nbytes // 8
    return {"input_ids": np.arange(count, dtype="int32"), "attention_mask": np.ones(count, "int32")}


def check_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[name], array) for name, array in expected.items())


def cpu_in_turns(contenders, rounds, clock=time.process_time):
    """The median CPU seconds of each function, after a first round that does not count."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            began = clock()
            result = run()
            seconds[name].append(clock() - began)
            del result
    return [statistics.median(each[1:]) for each in seconds.values()]


# An echo in one process


async def through_fastapi(path, trees):
    for body, _ in trees:
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        headers = [(b"content-length", b"%d" % len(body))]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        await app(scope, incoming.get, sent.put)
        assert sent.get_nowait()["status"] == 200
    check_equal(safetensors.numpy.load(sent.get_nowait()["body"]), trees[-1][1])


async def send_framed(writer, tree):
    data = safetensors.numpy.save(tree)
    writer.write(len(data).to_bytes(8, "little") + data)
    await writer.drain()


async def receive_framed(reader):
    length = int.from_bytes(await reader.readexactly(8), "little")
    return safetensors.numpy.load(await reader.readexactly(length))


async def through_streams(send, receive, trees):
    near, far = [await asyncio.open_connection(sock=each) for each in socket.socketpair()]

    async def serve():
        for _ in trees:
            await send(far[1], await receive(far[0]))

    with closing(near[1]), closing(far[1]):
        serving = asyncio.create_task(serve())
        for _, tree in trees:
            await send(near[1], tree)
            reply = await receive(near[0])
        await serving
    check_equal(reply, tree)


def echo(arguments):
    """Headers that repeat are remembered, so this is also measured with a new shape in every message."""
    count = arguments.requests
    sizes = {"one shape": [KIB] * count, "ever new shapes": [8 * (1 + index % 300) for index in range(count)]}
    with closing(asyncio.new_event_loop()) as loop:
        for label, own_sizes in sizes.items():
            trees = [(safetensors.numpy.save(tree), tree) for tree in map(request_of, own_sizes)]
            ways = {
                "FastAPI": (partial(through_fastapi, "/ours"), partial(through_fastapi, "/theirs")),
                "send and receive": (
                    partial(through_streams, at.send, at.receive),
                    partial(through_streams, send_framed, receive_framed),
                ),
            }
            for way, pair in ways.items():
                contenders = {
                    each: lambda each=each, trees=trees: loop.run_until_complete(each(trees)) for each in pair
                }
                mine, plain = (each / count * 1e6 for each in cpu_in_turns(contenders, arguments.rounds))
                print(f"1 KB echo, {way}, {label}: {mine:.0f} us of CPU, and {plain:.0f} us with safetensors' bytes")
                if label == "one shape":
                    yield target(f"{way}, times the CPU of safetensors' bytes", mine / plain, at_most=2.5)


# A whole server


def serve(listener):
    import uvicorn

    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


async def post(address, path, body, count):
    """Gives the last reply. The client is so small that it leaves the cores to the server."""
    reader, writer = await asyncio.open_connection(*address, limit=MIB)
    request = b"POST %s HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n%s" % (path, len(body), body)
    with closing(writer):
        for _ in range(count):
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            reply = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
    return reply


async def serve_a_burst(address, path, tree, count):
    """Gives the requests for each second of the server's CPU, and of the clock."""
    body = safetensors.numpy.save(tree)
    before = float(await post(address, b"/cpu", b"", 1))
    began = time.perf_counter()
    replies = await asyncio.gather(*(post(address, path, body, count) for _ in range(CLIENTS)))
    seconds = time.perf_counter() - began
    used = float(await post(address, b"/cpu", b"", 1)) - before
    check_equal(safetensors.numpy.load(replies[0]), tree)
    return CLIENTS * count / used, CLIENTS * count / seconds


def server(arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = SPAWN.Process(target=serve, args=(listener,))
        process.start()
        try:
            for nbytes, least in [(KIB, 0.8), (100 * KIB, 0.8), (MIB, 1), (2 * MIB, 1), (3 * MIB, 1), (16 * MIB, 1)]:
                count = max(1, min(arguments.requests, 64 * MIB // nbytes) // CLIENTS)
                rates = {b"/ours": [], b"/theirs": []}
                for _, path in itertools.product(range(arguments.rounds + 1), rates):
                    rates[path].append(
                        asyncio.run(serve_a_burst(listener.getsockname(), path, request_of(nbytes), count))
                    )
                mine, plain = (np.median(each[1:], axis=0) for each in rates.values())
                print(
                    f"uvicorn, {nbytes // KIB} KiB: {mine[0]:.0f} requests for each second of CPU ({mine[1]:.0f} by "
                    f"the clock), and {plain[0]:.0f} ({plain[1]:.0f}) with safetensors' bytes"
                )
                yield target(f"{nbytes // KIB} KiB, of safetensors' bytes", mine[0] / plain[0], at_least=least)
        finally:
            process.kill()


# Small tensors


def rows(arguments):
    """One block of a KV cache, in each of 32 layers. Only the caller's thread counts."""
    for heads in (2, 8):  # the call copies the smaller source, and samples the larger
        cache = [np.full((2, 16, 16, heads, 128), layer, "float16") for layer in range(32)]
        spill = [np.zeros_like(each) for each in cache]
        seconds = []
        for _ in range(10 * arguments.rounds):
            began = time.thread_time()
            transfer = at.copy_rows(cache, spill, src_rows=[3], out_rows=[5], dim=1)
            seconds.append(time.thread_time() - began)
            transfer.result()
        assert all(np.array_equal(out[:, 5], source[:, 3]) for source, out in zip(cache, spill, strict=True))
        label = f"the call of copy_rows, for {32 * cache[0][:, 3].nbytes // KIB} KiB in 32 layers"
        yield target(label, statistics.median(seconds) * 1e3, at_most=1, unit=" ms")


def compare(label, contenders, rounds):
    """Gives our time as a multiple of the other's, by CPU and by the clock."""
    ratios = []
    for kind, clock in (("CPU", time.process_time), ("the clock", time.perf_counter)):
        mine, other = cpu_in_turns(contenders, rounds, clock)
        print(f"{label}, by {kind}: {mine * 1e3:.1f} ms, and {other * 1e3:.1f} ms with {list(contenders)[1]}")
        ratios.append(mine / other)
    return ratios


def tensors(arguments):
    import torch

    arrays = {f"layer{index}.weight": np.full(KIB, index, "float32") for index in range(20_000)}
    with tempfile.NamedTemporaryFile() as file:
        at.save(arrays, file.name, durable=False).result()
        check_equal(at.load(file.name).result(), arrays)
        loaders = {
            "asynctensor": lambda: at.load(file.name).result(),
            "safetensors": lambda: safetensors.numpy.load_file(file.name),
        }
        _, by_clock = compare("a load of 20,000 NumPy tensors of 4 KiB", loaders, arguments.rounds)
    yield target("that load, of the speed of safetensors", 1 / by_clock, at_least=1.1)

    state = {f"layer{index}.weight": torch.full((KIB,), float(index)) for index in range(2000)}
    check_equal(at.tensor_copy(state).result(), state)
    copiers = {
        "asynctensor": lambda: at.tensor_copy(state).result(),
        "clone()": lambda: {name: tensor.clone() for name, tensor in state.items()},
    }
    _, by_clock = compare("a copy of 2,000 PyTorch tensors of 4 KiB", copiers, 5 * arguments.rounds)
    yield target("that copy, times the time of clone()", by_clock, at_most=2)
    state = {name: tensor.repeat(2) for name, tensor in state.items()}  # too large for the call to copy them itself
    compare("a copy of 2,000 PyTorch tensors of 8 KiB", copiers, 5 * arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=900, help="in each round")
    judge_parts(parser, echo, server, rows, tensors)


if __name__ == "__main__":
    main()
