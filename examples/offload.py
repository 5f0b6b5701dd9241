"""Generate tokens with GPT-2 on a device that is too small for its layers, by streaming them from the model's file.

While one layer computes, the next is read. Nothing is written back, since the weights do not change.

    python examples/offload.py                  # a simulated device, with room for three of the six layers
    python examples/offload.py --place cuda:0
"""

import argparse
import sys
from itertools import islice
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import GPT2LMHeadModel

import asynctensor as at

PROMPT = [464, 3139, 286, 4881, 318]  # token numbers


class StreamedLayers:
    """Gives each layer its weights just before it runs, and takes them away afterwards."""

    def __init__(self, model, file, place):
        self.file = file
        self.place = place
        self.stream = None
        self.layers = model.transformer.h
        prefix = "transformer.h" if "transformer.wte.weight" in file else "h"
        self.names = [name for name, _ in self.layers[0].named_parameters()]
        self.keys = [f"{prefix}.{index}.{name}" for index in range(len(self.layers)) for name in self.names]
        for layer in self.layers:
            self.drop(layer)
            layer.register_forward_pre_hook(self.fill)
            layer.register_forward_hook(self.drop)

    def fill(self, layer, _):
        if layer is self.layers[0]:
            self.stream = self.file.stream(self.place, keys=self.keys)
        tensors = [tensor for _, tensor in islice(self.stream, len(self.names))]
        if self.place.kind == "sim":  # it runs no kernels, so the host does its arithmetic
            tensors = at.tensor_copy(tensors, "cpu", framework="torch").result()
        layer.load_state_dict(dict(zip(self.names, tensors, strict=True)), strict=False, assign=True)

    def drop(self, layer, *_):
        empty = {name: parameter.to("meta") for name, parameter in layer.named_parameters()}
        layer.load_state_dict(empty, strict=False, assign=True)


def generate(model, device, count):
    """The likeliest tokens to follow the prompt."""
    tokens = torch.tensor([PROMPT], device=device) % model.config.vocab_size
    for _ in range(count):
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens.tolist(), logits.cpu()


def main(options):
    path = Path(options.model, "model.safetensors")
    if not path.exists():
        path = hf_hub_download(options.model, path.name)
    model = GPT2LMHeadModel.from_pretrained(options.model).eval()
    expected_tokens, expected_logits = generate(model, "cpu", options.tokens)
    layer_bytes = sum(each.nbytes for each in model.transformer.h.parameters())

    place = at.Place(options.place)
    device = options.place
    if place.kind == "sim":
        at.register_backend(at.SimBackend(memory=options.megabytes * 10**6))
        device = "cpu"
    with at.open(path) as file:
        streamed = StreamedLayers(model, file, place)
        for name, part in model.transformer.named_children():
            if name != "h":
                part.to(device)  # the embeddings and the last norm stay
        tokens, logits = generate(model, device, options.tokens)

    print(
        f"{len(streamed.layers)} layers, of {layer_bytes / 1e6:.0f} MB together, went through {place} for each token."
    )
    if tokens != expected_tokens or not torch.allclose(logits, expected_logits, atol=1e-2):
        sys.exit("The output differs from that of the whole model!")
    print(f"The {options.tokens} new tokens match those of the whole model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or its folder")
    parser.add_argument("--place", default="sim:0")
    parser.add_argument("--megabytes", type=int, default=85, help="the memory of the simulated device")
    parser.add_argument("--tokens", type=int, default=4)
    main(parser.parse_args())
