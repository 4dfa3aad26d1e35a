"""FLOPs of matrix products, convolutions, attention and recurrent layers, from their shapes.

A multiply-add is 2. Element-wise work, normalisation and pooling count as 0, as is the custom.
Each formula takes the operator's arguments, with a tensor given as its shape.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

from torch.utils.flop_counter import conv_flop_count, sdpa_backward_flop_count, sdpa_flop_count

Formula = Callable[[list[Any]], int]

_HEAVY = re.compile(
    r"conv(?!ert)|(^|_|b|add)mm|matmul|linear(?!\dd)|attention|transformer|rnn|lstm|gru|fft|"
    r"linalg_(?!vector_norm|norm|check)|cdist|cholesky|triangular_solve"
)
_LIGHT = re.compile(r"_fused_(lstm|gru)_cell|upsample|_check_|_choice|flatten_weight|_mask")
_BOOKKEEPING = ("aten", "autograd", "torch", "profiler", "prim", "c10d", "_c10d_functional", "fsdp")


def _product(left: int) -> Formula:
    """(…, m, k) times (…, k, n) or a vector, starting at argument `left`."""

    def count(args: list[Any]) -> int:
        (*outer, inner), right = args[left : left + 2]
        return int(2 * prod(outer) * inner * (right[-1] if right[1:] else 1))

    return count


def _grouped_product(args: list[Any]) -> int:
    a, b = args[:2]
    return int(2 * prod(a if len(b) == 3 else a[-2:]) * b[-1])


def _convolution(args: list[Any]) -> int:
    x, weight, _, stride, padding, dilation, transposed = args[:7]
    if transposed:
        return int(conv_flop_count(x, weight, x, transposed=True))
    dims = len(weight) - 2
    stride, padding, dilation = ((values * dims)[:dims] for values in (stride, padding, dilation))
    out = [
        (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for size, kernel, step, pad, gap in zip(
            x[2:], weight[2:], stride, padding, dilation, strict=True
        )
    ]
    return int(conv_flop_count(x, weight, [x[0], weight[0], *out]))


def _convolution_backward(args: list[Any]) -> int:
    # The input's and the weight's gradient each cost one forward. torch's own formula for the
    # weight's leaves out `groups`.
    grad, x, weight = args[:3]
    return int(conv_flop_count(x, weight, grad, transposed=args[7]) * sum(args[10][:2]))


def _same_heads(query: list[int], *others: list[int]) -> list[list[int]]:
    return [query, *([*query[:2], *shape[2:]] for shape in others)]


def _attention(args: list[Any]) -> int:
    return int(sdpa_flop_count(*_same_heads(*args[:3])))


def _attention_backward(args: list[Any]) -> int:
    return int(sdpa_backward_flop_count(args[0], *_same_heads(*args[1:4])))


def _multi_head_attention(args: list[Any]) -> int:
    (batch, targets, width), (_, sources, _) = args[:2]
    return int(4 * batch * width * (width * (targets + sources) + targets * sources))


def _recurrent(weights: Callable[[list[Any]], list[Any]], passes: int = 1) -> Formula:
    """Every weight matrix meets every time step of every sequence once."""
    return lambda args: (
        2 * passes * prod(args[0][:-1]) * sum(prod(w) for w in weights(args) if len(w) == 2)
    )


def _trilinear(args: list[Any]) -> int:
    # As nn.Bilinear uses it: (batch, a) x (out, a, b) x (batch, b).
    (batch, _), (out, a, b), _ = args[:3]
    return int(2 * batch * out * b * (a + 1))


_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], _product(1)),
    "_grouped_mm": _grouped_product,
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTION},
    **{f"_scaled_dot_product_{name}_backward": _attention_backward for name in _ATTENTION},
    "_native_multi_head_attention": _multi_head_attention,
    "mkldnn_rnn_layer": _recurrent(lambda args: args[1:3]),
    "mkldnn_rnn_layer_backward": _recurrent(lambda args: args[1:3], passes=2),
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], _recurrent(lambda args: args[1])),
    **dict.fromkeys(
        ["_cudnn_rnn_backward", "miopen_rnn_backward"], _recurrent(lambda args: args[1], passes=2)
    ),
    "_trilinear": _trilinear,
}


@lru_cache(maxsize=4096)
def formula(name: str) -> Formula | None:
    """The formula for an operator such as "aten::addmm", if there is one."""
    space, _, short = name.partition("::")
    return _FORMULAS.get(short.removesuffix("_")) if space == "aten" else None


def needs_lists(name: str) -> bool:
    """Whether the formula reads arguments that are lists of numbers, which cost more to get."""
    return "convolution" in name


@lru_cache(maxsize=4096)
def may_be_heavy(name: str) -> bool:
    """Whether leaving this operator out could make the count far too low."""
    space, colons, short = name.partition("::")
    if space == "aten":
        return bool(_HEAVY.search(short)) and not _LIGHT.search(short)
    return bool(colons) and space.isidentifier() and space not in _BOOKKEEPING
