"""Load a real model onto a device, save it, copy it back and compare every byte, while a 1 ms ticker runs."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asynctensor as at

MODEL = "distilbert/distilgpt2"


def choose_place():
    try:
        return at.get_context("cuda:0").place
    except at.PlaceError:
        print("No GPU is usable, so this runs on sim:0, a simulated device: its figures are not a GPU's.")
        return at.Place("sim:0")


def find_model(scratch):
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # whatever keeps the download from working, the example can go on
        print(f"{MODEL} cannot be fetched ({type(error).__name__}), so this runs on generated weights.")
    generator = np.random.default_rng(0)
    weights = {f"layer{index}.weight": generator.random((768, 3072), np.float32) for index in range(32)}
    at.save(weights, scratch / "generated.safetensors").result()
    return scratch / "generated.safetensors"


async def tick(delays):
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        delays.append(time.perf_counter() - start - 0.001)


async def leg(label, start_transfer):
    start = time.perf_counter()
    transfer = start_transfer()
    result = await transfer
    seconds, nbytes = time.perf_counter() - start, transfer.progress[1]
    print(f"{label:<22} {nbytes / 1e6:7.1f} MB in {seconds * 1e3:6.1f} ms  {nbytes / seconds / 1e9:5.2f} GB/s")
    return result


def same_bytes(first, second):
    def raw(array):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    return list(first) == list(second) and all(np.array_equal(raw(first[name]), raw(second[name])) for name in first)


async def main(model, place, saved):
    delays = []
    ticker = asyncio.create_task(tick(delays))
    weights = await leg(f"load onto {place}", lambda: at.load(model, place, keys="*"))
    await leg("save, durably", lambda: at.save(weights, saved))
    copied = await leg("copy back to the host", lambda: at.tensor_copy(weights, "cpu", framework="numpy"))
    reloaded = await leg("load the saved file", lambda: at.load(saved, framework="numpy"))
    ticker.cancel()
    print(f"The ticker was at worst {max(delays, default=0) * 1e3:.1f} ms late, in {len(delays)} ticks.")

    original = await at.load(model, framework="numpy", keys="*")
    if not (same_bytes(original, copied) and same_bytes(original, reloaded)):
        sys.exit("The bytes differ!")
    print(f"Every byte of {len(original)} tensors is equal.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PATH", help=f"a tensor file or a model folder (default: fetch {MODEL})")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".", prefix=".quickstart-") as folder:
        try:
            asyncio.run(
                main(arguments.model or find_model(Path(folder)), choose_place(), Path(folder, "saved.safetensors"))
            )
        except (at.AsyncTensorError, OSError) as error:
            sys.exit(f"error: {error}")
