"""The process that builds the library, and the one that tries it. `build.py` starts the first."""

from __future__ import annotations

import fcntl
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from nbprof.capture.backend.native import build


def make(library: Path) -> None:
    """Of several processes, one builds and the others wait for it."""
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists() or build.has_just_failed(library):
            return
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, library.name)
            trial = [sys.executable, "-m", f"{__package__}.trial", str(draft)]
            try:
                for command in (_compiling(draft), trial):
                    subprocess.run(
                        command, check=True, capture_output=True, timeout=build.TIME_LIMIT_S
                    )
            except subprocess.SubprocessError as error:
                output = getattr(error, "stderr", None) or b""
                library.with_suffix(".log").write_bytes(f"{error}\n".encode() + output)
            else:
                draft.replace(library)


def _compiling(output: Path) -> list[str]:
    """The standard, the string ABI and NDEBUG must be torch's, or classes have other layouts."""
    import torch

    home = Path(torch.__file__).parent
    standard = re.search(r"-std=c\+\+\d+", (home / "utils" / "cpp_extension.py").read_text("utf-8"))
    return [
        *build.compiler(),
        standard[0] if standard else "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-DNDEBUG", "-O2", "-fno-strict-aliasing", "-fPIC", "-shared"),
        *("-isystem", str(home / "include"), str(build.SOURCE)),
        *(f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-o", str(output)),
    ]


if __name__ == "__main__":
    make(Path(sys.argv[1]))
