"""Train a small PyTorch model in an async loop, with prefetched batches and a checkpoint every few steps.

    python examples/train.py runs/demo

Kill it at any moment and start it again: it resumes, and ends with the same weights, bit for bit.
"""

import argparse
import asyncio
import hashlib
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import asynctensor as at

SAMPLES, FEATURES, CLASSES, BATCH = 4096, 64, 10, 64


def batches(first_step, last_step):
    """The order depends only on the step, so a run resumes in mid-epoch however far prefetch had read."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES, generator=generator)
    labels = (inputs @ torch.randn(FEATURES, CLASSES, generator=generator)).argmax(1)

    def indices():
        for step in range(first_step, last_step):
            epoch, position = divmod(step, SAMPLES // BATCH)
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
            yield order[position * BATCH : (position + 1) * BATCH].tolist()

    # Without a generator of its own, the loader would draw from the one that dropout uses.
    return DataLoader(TensorDataset(inputs, labels), batch_sampler=indices(), generator=generator)


async def train(root, steps, every, device):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(FEATURES, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, CLASSES)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    random = torch.cuda if device.type == "cuda" else torch

    async with at.Checkpointer(root, keep=2) as checkpoints:
        try:
            step, state = await checkpoints.restore(place=device, fallback=True)
        except FileNotFoundError:
            step = 0
        else:
            for name, part in parts.items():
                part.load_state_dict(state[name])
            random.set_rng_state(state["random"])
            print(f"resumed at step {step}", flush=True)

        async for inputs, labels in at.prefetch(batches(step, steps), device):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if step % every == 0 or step == steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                await checkpoints.save(step, {**state, "random": random.get_rng_state()})
                print(f"step {step}: loss {loss.item():.4f}", flush=True)

    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    print(f"weights {hashlib.sha256(weights).hexdigest()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", nargs="?", default="runs/train", help="the folder or URL of the checkpoints")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which cuBLAS needs to be deterministic
    torch.use_deterministic_algorithms(True)
    asyncio.run(train(options.root, options.steps, options.every, options.device))


if __name__ == "__main__":
    main()
