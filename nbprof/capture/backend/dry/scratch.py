"""The memory that some kernels take for themselves, beside their results, while they run."""

from __future__ import annotations

from math import prod
from typing import Any

from nbprof.capture.backend.dry.hollow import Layout


def size(name: str, args: Any, result: Any, device: str) -> int:
    """The bytes for one call. The arguments have a `Layout` for each tensor."""
    rule = _RULES.get((name, device))
    return rule(args, result) if rule else 0


def _bytes(layout: Layout) -> int:
    return prod(layout.shape) * layout.dtype.itemsize


def _flash_backward(args: Any, result: Any) -> int:
    """The query's gradient is summed in float32, and grouped keys get one for every head."""
    query, key = args[1:3]
    heads, key_heads = query.shape[1], key.shape[1]
    spread = 2 * _bytes(key) * heads // key_heads if heads != key_heads else 0
    return int(4 * prod(query.shape) + spread)


def _efficient_backward(args: Any, result: Any) -> int:
    return int(4 * prod(args[1].shape))


def _product(args: Any, result: Any) -> int:
    """BLAS needs a copy of a matrix that is neither by rows nor by columns, as after `sum`."""
    return sum(_bytes(x) for x in args[-2:] if min(x.shape) > 1 and 1 not in x.strides[-2:])


_RULES = {
    **{(f"aten::{name}", at): _product for name in ("mm", "addmm") for at in ("cpu", "cuda")},
    ("aten::_scaled_dot_product_flash_attention_backward", "cuda"): _flash_backward,
    ("aten::_scaled_dot_product_efficient_attention_backward", "cuda"): _efficient_backward,
}
