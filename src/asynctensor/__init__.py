"""Move tensors between GPUs, memory, disks and networks without blocking an event loop."""
