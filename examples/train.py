"""Train a small PyTorch model in a loop that never waits for a copy or a disk.

    python examples/train.py runs/demo

Batches are prefetched, each step's metrics are read one step later, and checkpoints and the latest weights are written
while training goes on. Kill it at any moment and start it again: it resumes, and ends with the same weights, bit for
bit.
"""

import argparse
import asyncio
import hashlib
import os

import torch
from torch import nn

import asynctensor as at

SAMPLES, FEATURES, WIDTH, CLASSES, BATCH = 4096, 64, 512, 10, 64


class Batches:
    """Shuffled batches, for as many epochs as it takes. It keeps its position, as torchdata's loader does."""

    def __init__(self, steps):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(SAMPLES, FEATURES, generator=generator)
        self.labels = (self.inputs @ torch.randn(FEATURES, CLASSES, generator=generator)).argmax(1)
        self.steps, self.position = steps, 0

    def __iter__(self):
        while self.position < self.steps:
            epoch, index = divmod(self.position, SAMPLES // BATCH)
            # A generator of its own, since the loader runs ahead of the dropout that uses the global one.
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
            rows = order[index * BATCH : (index + 1) * BATCH]
            self.position += 1
            yield self.inputs[rows], self.labels[rows]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class RandomState:
    def __init__(self, device):
        self.modules = [torch, torch.cuda] if device.type == "cuda" else [torch]

    def state_dict(self):
        return {"states": [module.get_rng_state() for module in self.modules]}

    def load_state_dict(self, state):
        for module, saved in zip(self.modules, state["states"], strict=True):
            module.set_rng_state(saved)


def new_model():
    layers = [nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))


async def report(step, copy, every):
    metrics = await copy
    if step % every == 0:
        print(f"step {step}: loss {metrics['loss']:.4f}, accuracy {metrics['correct'] / BATCH:.2f}", flush=True)


async def train(root, steps, every, device):
    torch.manual_seed(0)
    model = new_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = at.prefetch(Batches(steps), device)
    parts = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "data": batches,
        "random": RandomState(device),
    }

    async with at.Checkpointer(root, keep=2) as checkpoints:
        try:
            step, state = await checkpoints.restore(place=device, fallback=True)
        except at.NoCheckpoint:
            step = 0
        else:
            for name, part in parts.items():
                part.load_state_dict(state[name])
            print(f"resumed at step {step}", flush=True)

        previous = exporting = None
        async for inputs, labels in batches:
            logits = model(inputs)
            loss = nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()  # it waits by itself if the export below is still reading the weights
            scheduler.step()
            step += 1

            # `loss.item()` would wait until the device is idle. By now it has this step to work on.
            metrics = at.tensor_copy({"loss": loss, "correct": (logits.argmax(1) == labels).sum()}, "cpu")
            if previous is not None:
                await report(*previous, every)
            previous = step, metrics

            if step % every == 0 or step == steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                await checkpoints.save(step, state, changed_by=parts["optimizer"])
                if exporting is not None:
                    await exporting
                exporting = at.save(model.state_dict(), f"{root}/weights.safetensors")

        if previous is not None:
            await report(*previous, every)
            await exporting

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
