"""What to do about memory that piles up. The findings and the post-mortem give the same advice."""

from __future__ import annotations

from nbprof.model.memory import Holder, Untracked
from nbprof.units import format_bytes


def for_holder(holder: Holder | None) -> str:
    if holder is None:
        return (
            "Something keeps its tensors, or a loss with its graph. Keep loss.item() or only what "
            "you need, and validate under torch.no_grad()."
        )
    keeps = f"`{holder.name}` keeps {format_bytes(holder.bytes)}"
    if holder.through_graph:
        return (
            f"{keeps} alive through the autograd graph of what it holds. Keep loss.item() or a "
            "detached tensor there, and validate under torch.no_grad()."
        )
    return f"{keeps}. Keep loss.item() or only what you need there, or empty it as you go."


def for_untracked(found: Untracked) -> str:
    if found.holder:
        return (
            f"`{found.holder.name}` holds {format_bytes(found.holder.bytes)} of arrays. Keep only "
            "what you need there, or write it to disk."
        )
    if found.is_fragmented:
        return (
            "Most of it is free, but malloc cannot reuse or return it. Keep numbers instead of "
            "small tensors between steps, or start Python with MALLOC_MMAP_THRESHOLD_=131072."
        )
    if not found.is_kept:
        return "Look there for a large NumPy array or Python object, and work on it in pieces."
    return "Look there for NumPy arrays, Python objects or a library's cache, and keep less."


def for_garbage() -> str:
    return (
        "An object that holds these tensors refers to itself, as through a parent, a bound method "
        "or a closure. Break that cycle, make one link a weakref, or call gc.collect() each step."
    )
