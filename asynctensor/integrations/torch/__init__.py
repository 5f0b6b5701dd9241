"""Offloading for PyTorch: activations, models and optimizers move to the host and back."""

from asynctensor.integrations.torch._activations import offload_activations
from asynctensor.integrations.torch._move import move

__all__ = ["move", "offload_activations"]
