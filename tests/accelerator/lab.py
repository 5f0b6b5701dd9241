"""`lab`, a PrivateUse1 device. PyTorch's dispatcher, streams and events are real, and the runtime under them is ours.

A process has one accelerator, for good, so tests load it only where TEST_ON_LAB is set.
"""

import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


def built():
    """The library, which is kept in `build/` for as long as its source and PyTorch stay the same."""
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = SOURCE.parents[2] / "build" / f"lab-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", SOURCE, *options, "-o", unfinished], check=True)
        unfinished.rename(library)
    return library


def load():
    torch.ops.load_library(built())
    torch.utils.rename_privateuse1_backend("lab")
    module = types.ModuleType("torch.lab")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 2
    module.current_device = torch.accelerator.current_device_index
    module._is_in_bad_fork = lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # recomputation asks
    module.manual_seed_all = lambda seed: None
    torch._register_device_module("lab", module)


if __name__ == "__main__":
    built()
