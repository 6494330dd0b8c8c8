"""Builds and loads no_driver.cpp. Import this before torch."""

import ctypes
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

assert "torch" not in sys.modules, "torch has already asked the real driver for its devices"


def _built() -> Path:
    source, torch = Path(__file__).with_name("no_driver.cpp"), importlib.metadata.distribution("torch")
    root, digest = torch.locate_file("torch"), hashlib.sha256(source.read_bytes() + torch.version.encode())
    library = Path(sys.prefix, f"no_driver-{digest.hexdigest()[:12]}.so")
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
            link = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu", "-o", f"{folder}/built.so"]
            subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", source, *link], check=True)
            Path(folder, "built.so").replace(library)
    return library


library = ctypes.PyDLL(_built())
library.counting_allocator.restype = ctypes.c_void_p
library.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
live_bytes, peak_bytes = (ctypes.c_int64.in_dll(library, name) for name in ("live_bytes", "peak_bytes"))
