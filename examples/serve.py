"""An embedding server that batches concurrent requests, answers with tensors, and takes new weights without a pause.

    python examples/serve.py --weights weights
    python examples/client.py "A first sentence" "A second one"
    python examples/client.py --swap tuned.safetensors

It needs torch, transformers, fastapi and uvicorn. It has no authentication, so it listens only on loopback.
"""

import argparse
import asyncio
import copy
import gc
import os
from collections import deque
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import torch
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from huggingface_hub import snapshot_download
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

import asynctensor as at
from asynctensor.integrations.asgi import TensorResponse, read_tensors

MOST_TEXTS, MOST_TOKENS = 64, 256  # of one request, and of one batch
TOKENS = {"input_ids": ((None, None), "int64"), "attention_mask": ((None, None), "int64")}


class Embedder:
    """Two copies of the model: one serves, and the other takes the next weights.

    The methods that are not coroutines run on the context's thread, one at a time. The switch runs
    there too, so no request sees a mix, and none is still using the spare when it is overwritten.
    """

    def __init__(self, place):
        self.place, self.context = place, at.get_context(place)
        self.weights = None  # the name of those that are serving
        self._swapping = asyncio.Lock()

    def build(self, folder):
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._live = AutoModel.from_config(AutoConfig.from_pretrained(folder)).eval().to(self.place)
        self._spare = copy.deepcopy(self._live)
        self.vocab_size = self._live.config.vocab_size

    async def swap(self, source, name):
        async with self._swapping:
            # This checks names, shapes and any checksums. Published files hold some names that the model lacks.
            await at.load(source, out=self._spare.state_dict(), strict=False, cast=True)
            await self.context.submit(self._verify_and_switch, name)

    def _verify_and_switch(self, name):
        if broken := [key for key, value in self._spare.state_dict().items() if not value.sum().isfinite()]:
            raise ValueError(f"{name} has values that are not finite in {broken[0]}")
        self._live, self._spare, self.weights = self._spare, self._live, name

    def _rows_of(self, request):
        """A request is a list of texts, or of rows already. A row is its ids and their mask."""
        if not isinstance(request[0], str):
            return request
        tokenized = self._tokenizer(request, truncation=True, max_length=MOST_TOKENS)["input_ids"]
        return [(torch.tensor(ids), torch.ones(len(ids), dtype=torch.int64)) for ids in tokenized]

    @torch.inference_mode()
    def embed(self, requests):
        """Give a reply for each request, from one forward pass."""
        rows = [row for request in requests for row in self._rows_of(request)]
        ids, mask = (pad_sequence(list(column), batch_first=True).to(self.place) for column in zip(*rows, strict=True))
        states = self._live(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = torch.nn.functional.normalize((states * mask[..., None]).sum(1)).cpu()  # one download for them all
        parts = pooled.split([len(request) for request in requests])
        return [{"embeddings": part, "weights": self.weights, "batch_size": len(rows)} for part in parts]


class Batcher:
    """The requests that arrive during one forward pass share the next, so a lone request never waits for company."""

    def __init__(self, embedder):
        self._embedder = embedder
        self._waiting = deque()  # requests, each with the future of its reply
        self._has_work = asyncio.Event()

    async def embed(self, request):
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((request, reply))
        self._has_work.set()
        return await reply

    async def run(self):
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._waiting:
                await self._answer(self._next_batch())

    def _next_batch(self):
        batch, room = [], MOST_TEXTS
        while self._waiting and len(self._waiting[0][0]) <= room:
            batch.append(self._waiting.popleft())
            room -= len(batch[-1][0])
        return batch

    async def _answer(self, batch):
        try:
            results = await self._embedder.context.submit(self._embedder.embed, [request for request, _ in batch])
        except Exception as error:
            if len(batch) > 1:  # one bad request must not fail its neighbours
                for each in batch:
                    await self._answer([each])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for (_, reply), result in zip(batch, results, strict=True):
            if not reply.cancelled():
                reply.set_result(result)


def checked_rows(tokens, vocab_size):
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    if ids.shape != mask.shape or not (0 < len(ids) <= MOST_TEXTS and 0 < ids.shape[1] <= MOST_TOKENS):
        raise HTTPException(400, f"both must have one shape, of up to {MOST_TEXTS} rows and {MOST_TOKENS} columns")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise HTTPException(400, f"input_ids must be from 0 to {vocab_size - 1}")
    return list(zip(ids, mask, strict=True))


def find_model(model):
    if os.path.isdir(model):
        return model
    return snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "vocab.txt", "model.safetensors"])


def create_app(model, weights_folder, place):
    embedder = Embedder(place)
    batcher = Batcher(embedder)

    @asynccontextmanager
    async def lifespan(app):
        folder = await asyncio.to_thread(find_model, model)
        await embedder.context.submit(embedder.build, folder)
        await embedder.swap(folder, "original")
        gc.freeze()  # a full collection of what transformers has imported would stop the loop
        batching = asyncio.create_task(batcher.run())
        yield
        batching.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.get("/health")
    async def health():
        return {"weights": embedder.weights}

    @app.post("/embed")
    async def embed(texts: Annotated[list[str], Body(embed=True, min_length=1, max_length=MOST_TEXTS)]):
        return TensorResponse(await batcher.embed(texts))

    @app.post("/embed-tokens")
    async def embed_tokens(request: Request):
        tokens = await read_tensors(request, max_bytes=16 * MOST_TEXTS * MOST_TOKENS, expect=TOKENS, framework="torch")
        return TensorResponse(await batcher.embed(checked_rows(tokens, embedder.vocab_size)))

    @app.post("/weights")
    async def swap(name: Annotated[str, Body(embed=True, pattern=r"^\w[\w.-]*$")]):
        try:
            await embedder.swap(f"{weights_folder.rstrip('/')}/{name}", name)
        except FileNotFoundError:
            raise HTTPException(404, f"there is no {name} in {weights_folder}") from None
        except ValueError as error:  # damaged, of another model, or not finite
            raise HTTPException(422, f"the weights were not changed: {error}") from None
        return {"weights": name}

    return app


def default_place():
    with suppress(at.PlaceError):
        if torch.cuda.is_available() and at.get_context("cuda:0"):
            return "cuda:0"
    return "cpu"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--weights", default="weights", help="the folder or URL that new weights come from")
    parser.add_argument("--place", default=default_place())
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # leave a core to the loop
    app = create_app(arguments.model, arguments.weights, arguments.place)
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
