"""Write a layer's output for a whole data set to one file, from a forward hook, in bounded memory."""

import argparse

import torch

import asynctensor as at

WIDTH = 384


def batches(count):
    """Stands in for a data set whose length is not known beforehand."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield torch.randint(30_000, (int(torch.randint(200, 300, (), generator=generator)), 16), generator=generator)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="embeddings.safetensors")
    parser.add_argument("--batches", type=int, default=400)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoder = torch.nn.Sequential(torch.nn.EmbeddingBag(30_000, WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
    model = torch.nn.Sequential(encoder, torch.nn.Linear(WIDTH, 2)).to(device).eval()

    with at.create(arguments.path, {"embeddings": ((None, WIDTH), "float32")}) as writer, torch.no_grad():

        def keep(module, inputs, output):
            # No later layer changes `output` in place. If one did, this would pass `output.clone()`.
            writer.append("embeddings", output)

        hook = encoder.register_forward_hook(keep)
        for batch in batches(arguments.batches):
            model(batch.to(device))
            writer.drain().result()  # waits only if the disk has fallen behind
        hook.remove()

    with at.open(arguments.path) as file, torch.no_grad():
        info = file.info("embeddings")
        last = file.read("embeddings", slice(-len(batch), None), framework="torch").result()
        assert torch.equal(last, encoder(batch.to(device)).cpu())
    print(f"{arguments.path} has {info.shape[0]:,} embeddings, {info.nbytes / 1e6:.1f} MB; the last reads back equal.")


if __name__ == "__main__":
    main()
