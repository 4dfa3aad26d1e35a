"""The entry point of `python -m nbprof` and of the `nbprof` command."""

import sys

from nbprof.cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
