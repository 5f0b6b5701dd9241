"""A client of serve.py: it prints how alike some sentences are, or asks for other weights. It needs httpx."""

import argparse
import asyncio
import sys

import httpx

import asynctensor as at

SENTENCES = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose again."]


async def check(response):
    if response.is_error:
        await response.aread()
        raise RuntimeError(f"the server answered {response.status_code}: {response.text}")


async def embed(client, texts):
    async with client.stream("POST", "/embed", json={"texts": texts}) as response:
        await check(response)
        return await at.receive(response.aiter_bytes())


async def main(arguments):
    async with httpx.AsyncClient(base_url=arguments.url, timeout=60) as client:
        if arguments.swap:
            await check(await client.post("/weights", json={"name": arguments.swap}))
        reply = await embed(client, arguments.texts)
    embeddings = reply["embeddings"]
    print(f"{embeddings.shape} {embeddings.dtype} from the weights {reply['weights']!r}; likeness to the first:")
    for likeness, text in zip(embeddings @ embeddings[0], arguments.texts, strict=True):
        print(f"{likeness:6.2f}  {text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=SENTENCES)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--swap", metavar="NAME", help="a file in the server's folder of weights, to switch to first")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments))
    except httpx.ConnectError:
        sys.exit(f"nothing answers at {arguments.url}; start examples/serve.py first")
    except RuntimeError as error:
        sys.exit(str(error))
