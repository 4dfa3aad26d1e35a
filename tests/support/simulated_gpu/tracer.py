"""Builds tracer.cpp against the installed torch, once, and loads it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("tracer.cpp")


def load():
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home}{torch.__version__}".encode()).hexdigest()
    built = Path(tempfile.gettempdir(), f"nbprof-tracer-{os.getuid()}-{key[:16]}.so")
    if not built.exists():
        draft = built.with_suffix(f".{os.getpid()}")
        flags = [
            "-std=c++20",
            "-shared",
            "-fPIC",
            "-DFMT_HEADER_ONLY",
            "-DKINETO_NAMESPACE=libkineto",
        ]
        paths = [f"-I{home}/include", f"-I{home}/include/kineto", f"-L{home}/lib"]
        subprocess.run(
            ["g++", *flags, *paths, SOURCE, "-ltorch_cpu", "-lc10", "-o", draft], check=True
        )
        draft.replace(built)
    # PyDLL keeps the GIL, so that no other thread gets between a report and its time.
    library = ctypes.PyDLL(str(built))
    library.report_call.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 3]
    library.report_work.argtypes = library.report_call.argtypes
    library.report_overhead.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 2]
    library.report_block.argtypes = [ctypes.c_int64] * 2
    return library
