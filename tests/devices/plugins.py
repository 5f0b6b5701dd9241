"""Backends as a plug-in's author would write them."""

import asynctensor as at


class Minimal(at.Backend):
    """Only the required methods, on a strict device, so that every fallback runs."""

    def __init__(self, name="npu"):
        self.name = name
        self.device = at.SimBackend(name)

    def device_count(self):
        return 2

    def allocate(self, device, nbytes, stream):
        return self.device.allocate(device, nbytes, stream)

    def create_stream(self, device):
        return self.device.create_stream(device)

    def record_event(self, device, stream):
        return self.device.record_event(device, stream)

    def wait_event(self, device, stream, event):
        self.device.wait_event(device, stream, event)

    def synchronize_event(self, device, event):
        self.device.synchronize_event(device, event)

    def copy(self, device, stream, dst, src, nbytes, direction):
        self.device.copy(device, stream, dst, src, nbytes, direction)
