"""Streams, S3 reads, a weight swap under load, and stalled peers. Every server here is started on loopback.

python -m benchmarks.serving [streams] [s3] [swap] [stalled]
"""

import argparse
import asyncio
import gc
import io
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import anyio.abc
import numpy as np
import safetensors.numpy

import asynctensor as at
from benchmarks.measure import KIB, MIB, in_turns, judge_parts, random_tensors, target
from benchmarks.ports import free_port

SPAWN = multiprocessing.get_context("spawn")


def check_equal(expected, name, result):
    assert all(np.array_equal(result[key], array) for key, array in expected.items()), name


# send and receive, against the plainest code that moves the same bytes


class Wire(NamedTuple):
    writer: object
    reader: object
    write: object  # all of a buffer
    read_into: object  # some of a view, and gives the count


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


async def copy_into(receive, view):
    data = await receive(min(len(view), MIB))
    view[: len(data)] = data
    return len(data)


@asynccontextmanager
async def open_wire(kind):
    near, far = tcp_pair()
    if kind == "sockets":
        with near, far:
            near.setblocking(False)
            far.setblocking(False)
            loop = asyncio.get_running_loop()
            yield Wire(near, far, partial(loop.sock_sendall, near), partial(loop.sock_recv_into, far))
    elif kind == "anyio streams":
        wrap = anyio.abc.SocketStream.from_socket
        async with await wrap(near) as writer, await wrap(far) as reader:
            yield Wire(writer, reader, writer.send, partial(copy_into, reader.receive))
    else:
        (_, writer), (reader, other) = [await asyncio.open_connection(sock=each) for each in (near, far)]

        async def write(data):
            writer.write(data)
            await writer.drain()

        with closing(writer), closing(other):
            yield Wire(writer, reader, write, partial(copy_into, reader.read))


async def write_all(wire, buffers):
    for buffer in buffers:
        view = memoryview(buffer).cast("B")
        for start in range(0, len(view), MIB):
            await wire.write(view[start : start + MIB])


async def fill(wire, buffer):
    view = memoryview(buffer).cast("B")
    while len(view):
        view = view[await wire.read_into(view) :]
    return buffer


async def bare_loop(wire, tree):
    async def read():
        return {name: await fill(wire, np.empty_like(array)) for name, array in tree.items()}

    return (await asyncio.gather(write_all(wire, tree.values()), read()))[1]


async def safetensors_bytes(wire, tree):
    data = safetensors.numpy.save(tree)
    _, received = await asyncio.gather(write_all(wire, [data]), fill(wire, np.empty(len(data), np.uint8)))
    return safetensors.numpy.load(received.tobytes())  # it takes only bytes


async def send_and_receive(wire, tree):
    return (await asyncio.gather(at.send(wire.writer, tree), at.receive(wire.reader, max_bytes=1 << 40)))[1]


def streams(arguments):
    tree = random_tensors(16, arguments.stream_mib * MIB // 16)

    async def through(kind, move):
        async with open_wire(kind) as wire:
            return await move(wire, tree)

    ways = {"bare loop": bare_loop, "safetensors bytes": safetensors_bytes, "asynctensor": send_and_receive}
    with closing(asyncio.new_event_loop()) as loop:
        for kind in ("sockets", "asyncio streams", "anyio streams"):
            contenders = {
                name: lambda move=move, kind=kind: loop.run_until_complete(through(kind, move))
                for name, move in ways.items()
            }
            timings = in_turns(contenders, arguments.rounds, check=partial(check_equal, tree), prime_bytes=1024 * MIB)
            for name, timing in timings.items():
                print(f"{kind}, {arguments.stream_mib} MiB, {name}: {timing.rate(arguments.stream_mib * MIB)}")
            ours = timings["asynctensor"].median
            yield target(f"{kind}, of a bare loop", timings["bare loop"].median / ours, at_least=0.8)
            yield target(f"{kind}, of safetensors bytes", timings["safetensors bytes"].median / ours, at_least=1.5)


# A load from S3, where each request is late and each connection is slow


def serve_slowly(path, latency, rate, announce):
    """S3's GET, for one object. A general S3 server on the same cores would be the bottleneck."""
    data = memoryview(Path(path).read_bytes())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            time.sleep(latency)
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
            start, end = (int(wanted[1]), min(int(wanted[2]) + 1, len(data))) if wanted else (0, len(data))
            self.send_response_only(206 if wanted else 200)
            self.send_header("content-length", end - start)
            self.send_header("etag", '"1"')
            self.send_header("last-modified", self.date_time_string(0))
            if wanted:
                self.send_header("content-range", f"bytes {start}-{end - 1}/{len(data)}")
            self.end_headers()
            began = time.perf_counter()
            for low in range(start, end, 256 * KIB):
                high = min(end, low + 256 * KIB)
                time.sleep(max(0, began + (high - start) / rate - time.perf_counter()))
                self.wfile.write(data[low:high])

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        announce.put(server.server_port)
        server.serve_forever()


def s3(arguments):
    from obstore.store import S3Store

    tree = random_tensors(16, arguments.object_mib * MIB // 16)
    with tempfile.NamedTemporaryFile() as file:
        at.save(tree, file.name, durable=False).result()
        server = SPAWN.Process(target=serve_slowly, args=(file.name, 0.02, 50e6, ports := SPAWN.Queue()))
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{ports.get(timeout=60)}"
            options = {"endpoint": endpoint, "access_key_id": "dummy", "secret_access_key": "dummy"}
            store = S3Store("bucket", client_options={"allow_http": True, "timeout": "10min"}, **options)
            contenders = {
                "one GET, not parsed": lambda: store.get("model").bytes(),
                "asynctensor": lambda: at.load("s3://bucket/model", storage_options=options).result(),
            }
            timings = in_turns(
                contenders,
                min(3, arguments.rounds),
                check=lambda name, result: name == "asynctensor" and check_equal(tree, name, result),
            )
        finally:
            server.kill()
    for name, timing in timings.items():
        print(f"S3 at 20 ms and 50 MB/s a connection, {arguments.object_mib} MiB, {name}: {timing}")
    one_get, ours = timings.values()
    yield target("an S3 load, of one GET", one_get.median / ours.median, at_least=4)


# examples/serve.py takes new weights under load


@contextmanager
def example_server(model, weights_folder):
    """Gives its port."""
    port = free_port()
    script = Path(__file__).parent.parent / "examples" / "serve.py"
    command = [sys.executable, script, "--model", model, "--weights", weights_folder, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            for _ in range(3000):
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"the server ended:\n{log.read()}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


@asynccontextmanager
async def connect(port):
    """An HTTP client so small that 32 of them leave the cores to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def request(path, **fields):
        body = json.dumps(fields) if fields else ""
        head = f"{'POST' if fields else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json"
        writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        async with asyncio.timeout(60):
            reply = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))
        if not reply.startswith(b"HTTP/1.1 200"):
            raise OSError(f"{reply.splitlines()[0]}: {content}")
        return content

    with closing(writer):
        yield request


async def repeat(port, seconds, action, pause=0.0):
    """What each `action(request)` gave, or its failure."""
    results, deadline = [], time.monotonic() + seconds
    async with connect(port) as request:
        while time.monotonic() < deadline and len(results) < 100_000:
            try:
                results.append(await action(request))
            except (OSError, EOFError) as error:
                return [*results, error]
            await asyncio.sleep(pause)
    return results


class SwapRun(NamedTuple):
    swaps: int
    replies: dict  # their count, by the weights that they name
    failures: list
    mixed: int
    idle_p99: float
    loaded_p99: float


async def swap_under_load(port, names, seconds, clients=32):
    """`names` are two files in the server's folder of weights."""

    async def embed(request):
        return await request("/embed", texts=["a short sentence", "and one more"])

    async def health(request):
        began = time.perf_counter()
        await request("/health")
        return time.perf_counter() - began

    async def swap(request):
        names.reverse()
        return await request("/weights", name=names[0])

    names, expected = list(names), {}
    async with connect(port) as request:
        for _ in names:
            await swap(request)
            expected[names[0]] = (await at.load(await embed(request), framework="numpy"))["embeddings"]
    assert not np.allclose(*expected.values(), atol=1e-3)
    idle = await repeat(port, seconds / 4, health, 0.005)
    loaded, swaps, *answers = await asyncio.gather(
        repeat(port, seconds, health, 0.005),
        repeat(port, seconds, swap, 0.05),
        *(repeat(port, seconds, embed) for _ in range(clients)),
    )
    failures = [each[-1] for each in (idle, loaded, swaps, *answers) if isinstance(each[-1], Exception)]
    replies = [
        await at.load(body, framework="numpy") for bodies in answers for body in bodies if isinstance(body, bytes)
    ]
    return SwapRun(
        len(swaps),
        {name: sum(reply["weights"] == name for reply in replies) for name in names},
        failures,
        sum(not np.allclose(reply["embeddings"], expected[reply["weights"]], atol=1e-5) for reply in replies),
        *(np.percentile([each for each in times if isinstance(each, float)], 99) for times in (idle, loaded)),
    )


def write_two_versions(model, folder):
    """Every floating-point tensor differs, so that any mix of them shows."""
    weights, generator = at.load(model, framework="numpy").result(), np.random.default_rng(0)
    at.save(weights, f"{folder}/a.safetensors", durable=False).result()
    for array in weights.values():
        if array.dtype.kind == "f":
            array += generator.standard_normal(array.shape, np.float32) * 0.02
    at.save(weights, f"{folder}/b.safetensors", durable=False).result()
    return "a.safetensors", "b.safetensors"


def swap(arguments):
    from huggingface_hub import hf_hub_download

    model = arguments.model
    with tempfile.TemporaryDirectory() as folder, example_server(model, folder) as port:
        names = write_two_versions(
            model if os.path.isdir(model) else hf_hub_download(model, "model.safetensors"), folder
        )
        run = asyncio.run(swap_under_load(port, names, arguments.seconds))
    print(f"{run.swaps} swaps under 32 clients; replies: {run.replies}", *run.failures, sep="\n")
    print(f"p99 of /health: {run.idle_p99 * 1e3:.1f} ms idle, {run.loaded_p99 * 1e3:.1f} ms under load and swaps")
    yield target("failed requests", len(run.failures), at_most=0)
    yield target("replies from mixed weights", run.mixed, at_most=0)
    yield target("p99 of /health above idle", (run.loaded_p99 - run.idle_p99) * 1e3, at_most=10, unit=" ms")


# Peers that stop in the middle of a message

MESSAGE_BYTES, ARRIVED_BYTES = 32 * MIB, 256 * KIB
BOUND_BYTES = 4 * MIB  # for each peer, as docs/guides/serving.md states, beyond what has arrived from it


class Stall(NamedTuple):
    bytes_per_peer: int
    bound: int
    in_flight: int
    staging_in_use: int
    others_finished: bool


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def settled_resident_bytes():
    sizes = [resident_bytes()]
    while len(sizes) < 100 and (len(sizes) < 5 or sizes[-1] > sizes[-5] + MIB):
        await asyncio.sleep(0.1)
        sizes.append(resident_bytes())
    return max(sizes)


async def other_transfers(array, place):
    on_place = await at.tensor_copy_sync(array, place)
    with tempfile.NamedTemporaryFile() as file:
        await at.save(on_place, file.name, durable=False)
        async with open_wire("sockets") as wire:
            return await send_and_receive(wire, await at.load(file.name, place))


def stall_peers(direction, place, count):
    """Run this in a new process, whose resident size it watches."""

    # Staging is no peer's memory. Under this cap it is one slab, which the warm-up makes, so it cannot grow later.
    at.configure(staging_bytes=16 * MIB)

    async def run():
        array = np.random.default_rng(0).integers(0, 256, MESSAGE_BYTES, np.uint8)
        source = await at.tensor_copy(array, place)
        await at.send(message := io.BytesIO(), source)
        await other_transfers(array, place)  # so that the pools have grown
        async with AsyncExitStack() as stack:
            await asyncio.sleep(0.1)
            gc.collect()
            before, tasks = resident_bytes(), []
            for _ in range(count):
                ours, peer = tcp_pair()
                stack.enter_context(peer).setblocking(False)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)  # spares the kernel's memory
                reader, writer = await asyncio.open_connection(sock=ours)
                stack.callback(lambda writer=writer: writer.transport.abort())
                tasks.append(
                    asyncio.create_task(at.send(writer, source) if direction == "send" else at.receive(reader, place))
                )
                if direction == "receive":
                    await asyncio.get_running_loop().sock_sendall(peer, message.getbuffer()[:ARRIVED_BYTES])
            grown, statistics = await settled_resident_bytes() - before, at.statistics()
            finished = np.array_equal(await asyncio.wait_for(other_transfers(array, place), 60), array)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        bound = BOUND_BYTES + ARRIVED_BYTES * (direction == "receive")
        return Stall(grown // count, bound, statistics.transfers_in_flight, statistics.staging_in_use, finished)

    return asyncio.run(run())


def stalled(arguments):
    for direction in ("receive", "send"):
        for place in ("cpu", arguments.device):
            with ProcessPoolExecutor(1, SPAWN) as process:
                found = process.submit(stall_peers, direction, place, arguments.peers).result()
            assert found.others_finished and found.in_flight == arguments.peers
            label = f"{arguments.peers} stalled peers, {direction}, {place}: memory for each"
            yield target(label, found.bytes_per_peer / MIB, at_most=found.bound / MIB, unit=" MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--stream-mib", type=int, default=256)
    parser.add_argument("--object-mib", type=int, default=256)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seconds", type=float, default=15, help="of load during the swaps")
    parser.add_argument("--peers", type=int, default=200)
    parser.add_argument("--device", default="sim:0")
    judge_parts(parser, streams, s3, swap, stalled)


if __name__ == "__main__":
    main()
