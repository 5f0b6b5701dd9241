"""A trainer that publishes its weights after every step, and two servers that follow it while they answer requests.

POST /pin with {"version": 7} holds a server at that version, also an older one. With null, it follows again.

    python examples/fleet.py                                # all three, with a client that rolls one server back
    python examples/fleet.py trainer --root weights         # or each in a terminal of its own
    python examples/fleet.py replica --root weights --port 8001

It needs torch, transformers, fastapi, uvicorn and httpx. It has no authentication, so it listens only on loopback.
"""

import argparse
import asyncio
import logging
import socket
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Annotated

import httpx

import asynctensor as at

TEXT = "The fleet follows the trainer, and every reply names the version of the weights that gave it."


def train(arguments):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate)
    with at.Publisher(arguments.root, dtype="bfloat16") as publisher:
        for _ in range(arguments.steps):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            publisher.publish(model.state_dict()).result()  # waits only for the snapshot


def serve(arguments):
    import torch
    import uvicorn
    from fastapi import Body, FastAPI, HTTPException
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype=torch.bfloat16).eval()
    subscriber = at.Subscriber(arguments.root)
    in_use, ready = asyncio.Lock(), asyncio.Event()  # a request and an update each hold the lock
    one_pin_at_a_time = asyncio.Lock()
    following = None

    async def take(version=None):
        update = await subscriber.fetch(version)  # requests go on meanwhile
        async with in_use:
            await update.apply(out=model.state_dict())
            ready.set()
        print(f"port {arguments.port}: version {update.version} took {update.nbytes:,} bytes", flush=True)

    async def follow():
        while True:
            try:
                await take()
            except (OSError, at.FormatError, at.MismatchError):  # none of these has changed the weights
                logging.exception("an update failed")
                await asyncio.sleep(1)

    @asynccontextmanager
    async def lifespan(app):
        nonlocal following
        async with subscriber:
            following = asyncio.create_task(follow())
            yield
            following.cancel()

    @torch.inference_mode()
    def predict(text):
        tokens = tokenizer(text, truncation=True, max_length=64, return_tensors="pt").input_ids
        scores = model(tokens).logits[0, -1].float().log_softmax(0)
        return {"token": tokenizer.decode(scores.argmax()), "log_probability": scores.max().item()}

    app = FastAPI(lifespan=lifespan)

    @app.post("/next-token")
    async def next_token(text: Annotated[str, Body(embed=True, min_length=1)]):
        await ready.wait()
        async with in_use:
            return {"version": subscriber.version, **await asyncio.to_thread(predict, text)}

    @app.get("/versions")
    async def versions():
        return await subscriber.versions()

    @app.post("/pin")
    async def pin(version: Annotated[int | None, Body(embed=True)] = None):
        nonlocal following
        async with one_pin_at_a_time:
            if version is not None and version not in await subscriber.versions():
                raise HTTPException(404, f"version {version} cannot be fetched")
            async with in_use:  # so that no update is half applied
                following.cancel()
            if version is None:
                following = asyncio.create_task(follow())
            else:
                await take(version)
            return {"version": subscriber.version}

    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # in TIME_WAIT, the port goes to no other program while the replica starts
        return listener.getsockname()[1]


def run_all(arguments):
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())

        def start(*options):
            command = [sys.executable, __file__, *map(str, options), "--model", arguments.model, "--root", root]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            return process

        ports = [free_port(), free_port()]
        processes = [start("replica", "--port", port) for port in ports]
        processes.append(start("trainer", "--steps", arguments.steps, "--rate", arguments.rate))
        counts, answers = Counter(), defaultdict(set)
        latest = {}  # by port, the version of its last reply

        async def keep_asking(client, port):
            while True:
                with suppress(httpx.ConnectError, httpx.ReadTimeout):  # it is starting, or has no weights yet
                    reply = await client.post(f"http://127.0.0.1:{port}/next-token", json={"text": TEXT[:21]})
                    version, *answer = reply.raise_for_status().json().values()
                    latest[port] = version
                    counts[version] += 1
                    answers[version].add(tuple(answer))
                await asyncio.sleep(0.02)

        async def until_they_serve(*versions):
            latest.clear()
            while latest != dict(zip(ports, versions, strict=True)):
                if any(process.poll() for process in processes):
                    raise RuntimeError("a process has failed")
                await asyncio.sleep(0.02)

        async def operate():
            newest, first = arguments.steps, f"http://127.0.0.1:{ports[0]}"
            async with httpx.AsyncClient(trust_env=False) as client, asyncio.TaskGroup() as tasks:
                asking = [tasks.create_task(keep_asking(client, port)) for port in ports * 2]
                await until_they_serve(newest, newest)
                kept = (await client.get(f"{first}/versions", timeout=None)).raise_for_status().json()
                (await client.post(f"{first}/pin", json={"version": kept[0]}, timeout=None)).raise_for_status()
                await until_they_serve(kept[0], newest)
                print(f"One replica was rolled back to version {kept[0]}, while the other served version {newest}.")
                (await client.post(f"{first}/pin", json={"version": None}, timeout=None)).raise_for_status()
                await until_they_serve(newest, newest)
                for task in asking:
                    task.cancel()

        asyncio.run(operate())
    for version in sorted(answers):
        print(f"version {version} gave {counts[version]} replies: {answers[version]}")
    if any(len(each) > 1 for each in answers.values()):
        sys.exit("one version gave several answers")
    print(f"Both replicas reached version {arguments.steps}, and each version gave one answer.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", nargs="?", choices=["trainer", "replica"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--root", default="weights", help="the folder or URL of the versions, for a single role")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1e-6, help="the learning rate")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    {None: run_all, "trainer": train, "replica": serve}[arguments.role](arguments)


if __name__ == "__main__":
    main()
