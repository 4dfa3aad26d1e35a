"""Runs every function of a new library, in a process that can afford to crash."""

from __future__ import annotations

import sys
import threading
from pathlib import Path

import torch

from nbprof.capture.backend.kineto.control import Kineto
from nbprof.capture.backend.native.library import Library


def expect(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"The recorder did not see {what}.")


def try_out(library: Library) -> None:
    weight = torch.ones(5, 7, requires_grad=True)
    kineto = Kineto(host=False)
    for ops in (False, True):
        library.start(memory=True, ops=ops)
        if kineto.has_work:
            kineto.start()
        library.listen(True)
        torch.mm(torch.ones(3, 5), weight).sum().backward()
        kept = torch.ones(11).share_memory_(), torch.ones(13)
        library.listen(False)
        expect(not kineto.running or kineto.stop_with(library.stop_kineto), "Kineto stop")
        taken = library.take()
        library.stop()
        del kept

        threads = {*taken.nodes["thread"], *taken.nodes["forward_thread"]}
        expect(len(taken.nodes) == 3 and threads == {threading.get_native_id()}, "three nodes")
        sizes = taken.blocks["size"].tolist()
        expect(sizes.count(84) == sizes.count(-84) > 0, "a product's memory")
        expect(sizes.count(44) == 2, "shared memory")
        if ops:
            product = next(text for text in taken.signatures if text.startswith(b"aten::mm\0"))
            left, right = library.arguments(product, with_lists=True)
            expect((left.shape, right.shape, left.dtype) == ((3, 5), (5, 7), "float32"), "shapes")


if __name__ == "__main__":
    try_out(Library(Path(sys.argv[1])))
