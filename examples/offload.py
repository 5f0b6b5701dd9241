"""Run a model's layers from disk through a device that is too small to hold them all.

While one layer computes, the next is read and the one before is written back, so the device needs room for three.

    python examples/offload.py                  # a simulated device with room for three layers
    python examples/offload.py --place cuda:0
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

import asynctensor as at

LAYERS_ON_DEVICE = 3


def make_layer(index, width):
    generator = np.random.default_rng(index)
    weight = generator.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    return {"weight": weight, "bias": generator.standard_normal(width, np.float32)}


def forward(xp, x, weight, bias):
    return xp.tanh(x @ weight + bias)


async def compute(layer, x):
    place = layer["weight"].place
    if place.kind == "cuda":
        import cupy

        def on_gpu():
            return forward(cupy, cupy.asarray(x), cupy.from_dlpack(layer["weight"]), cupy.from_dlpack(layer["bias"]))

        return await at.get_context(place).submit(on_gpu)
    # A simulated device runs no kernels, so the host does its arithmetic.
    arrays = await at.tensor_copy(layer, "cpu", framework="numpy")
    return await at.get_context("cpu").submit(forward, np, x, arrays["weight"], arrays["bias"])


async def put_on_disk(arrays, place, path):
    """The layer's tensors are windows onto one buffer, so that it comes and goes as a whole."""
    layer = await at.flatten(await at.tensor_copy(arrays, place, framework="tensor"))
    await layer["weight"].base.offload(path)
    return layer


async def run(layers, paths, x):
    buffers = [layer["weight"].base for layer in layers]
    arriving, leaving = buffers[0].reload(), None
    for index, layer in enumerate(layers):
        await arriving
        if index + 1 < len(layers):
            arriving = buffers[index + 1].reload()
        x = await compute(layer, x)
        if leaving is not None:
            await leaving  # makes room for the next reload
        leaving = buffers[index].offload(paths[index])
    await leaving
    return await at.tensor_copy(x, "cpu", framework="numpy")


async def main(options):
    layer_bytes = 4 * options.width * (options.width + 1)
    if at.Place(options.place).kind == "sim":
        at.register_backend(at.SimBackend(memory=LAYERS_ON_DEVICE * layer_bytes))
    x = expected = np.ones((8, options.width), np.float32)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        paths = [Path(folder, f"layer{index}.safetensors") for index in range(options.layers)]
        layers = []
        for index, path in enumerate(paths):
            arrays = make_layer(index, options.width)
            expected = forward(np, expected, **arrays)
            layers.append(await put_on_disk(arrays, options.place, path))
        start = time.perf_counter()
        result = await run(layers, paths, x)
        seconds = time.perf_counter() - start
    np.testing.assert_allclose(result, expected, atol=1e-3)
    print(
        f"{options.layers} layers of {layer_bytes / 1e6:.3g} MB went through {options.place}, "
        f"at most {LAYERS_ON_DEVICE} at a time, in {seconds:.3f} s"
    )
    print("The output matches the model run in host memory.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--place", default="sim:0")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--folder", help="where the layers' files go; the default is the temporary folder")
    asyncio.run(main(parser.parse_args()))
