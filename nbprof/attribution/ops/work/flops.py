"""FLOPs and bytes of matrix products, convolutions, attention and recurrent layers.

A multiply-add is 2. Element-wise work, normalisation and pooling count as 0, as is the custom.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from math import prod

from nbprof.attribution.ops.work.operands import Arguments, Operand, Shape, read, tensors

#: Gives an operator's FLOPs, and the bytes of its results.
Formula = Callable[[Arguments], tuple[int, int]]

_HEAVY = re.compile(
    r"conv(?!ert)|(^|_|b|add)mm|matmul|linear(?!\dd)|attention|transformer|rnn|lstm|gru|fft|"
    r"linalg_(?!vector_norm|norm|check)|cdist|cholesky|triangular_solve"
)
_LIGHT = re.compile(
    r"_fused_(lstm|gru)_cell|upsample|_check_|_choice|flatten_weight|_mask|reorder|(pre|un)pack"
)
_PACKED = re.compile(r"quant|onednn|fbgemm|sparse|pack")
_BOOKKEEPING = ("c10d", "_c10d_functional", "_dtensor", "fsdp")
#: Namespaces whose operators' names tell what they do.
OWN = ("aten", "prims", "quantized")


def _product(left: int, sums_batches: bool = False) -> Formula:
    """(…, m, k) times (…, k, n) or a vector, starting at argument `left`."""

    def count(args: Arguments) -> tuple[int, int]:
        a, b = args[left : left + 2]
        *outer, inner = a.shape
        width = b.shape[-1] if b.shape[1:] else 1
        # Products of int8 and float8 have wider results.
        itemsize = 4 if a.dtype == "int8" else max(a.itemsize, 2)
        return 2 * prod(outer) * inner * width, prod(outer[sums_batches:]) * width * itemsize

    return count


def _linear(args: Arguments) -> tuple[int, int]:
    x, weight = args[:2]
    results = prod(x.shape[:-1]) * weight.shape[0]
    return 2 * results * x.shape[-1], results * x.itemsize


def _grouped_product(args: Arguments) -> tuple[int, int]:
    a, b = args[:2]
    rows = prod(a.shape[:-1] if len(b.shape) == 3 else a.shape[-2:-1]) * b.shape[-1]
    return 2 * rows * a.shape[-1], rows * a.itemsize


def _convolved(
    x: Operand, weight: Operand, stride: Shape, padding: Shape, dilation: Shape
) -> tuple[int, int]:
    places = x.shape[0] * prod(
        (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for size, kernel, step, pad, gap in _by_axis(x, weight, stride, padding, dilation)
    )
    return 2 * places * weight.elements, places * weight.shape[0] * x.itemsize


def _by_axis(x: Operand, weight: Operand, *options: Shape) -> list[Shape]:
    axes = len(weight.shape) - 2
    spread = ((values * axes)[:axes] for values in options)
    return list(zip(x.shape[2:], weight.shape[2:], *spread, strict=True))


def _convolution(args: Arguments) -> tuple[int, int]:
    x, weight, _, stride, padding, dilation, transposed, extra, groups = args[:9]
    if not transposed:
        return _convolved(x, weight, stride, padding, dilation)
    places = prod(
        (size - 1) * step - 2 * pad + gap * (kernel - 1) + more + 1
        for size, kernel, step, pad, gap, more in _by_axis(
            x, weight, stride, padding, dilation, extra
        )
    )
    flops = 2 * x.shape[0] * prod(x.shape[2:]) * weight.elements
    return flops, x.shape[0] * weight.shape[1] * groups * places * x.itemsize


def _convolution_backward(args: Arguments) -> tuple[int, int]:
    # The input's and the weight's gradient each cost one forward.
    grad, x, weight = args[:3]
    for_input, for_weight = args[10][:2]
    forward = 2 * x.shape[0] * prod((x if args[7] else grad).shape[2:]) * weight.elements
    return forward * (for_input + for_weight), for_input * x.size + for_weight * weight.size


def _attention(args: Arguments) -> tuple[int, int]:
    query, key, value = args[:3]
    (batch, heads, targets, width), out = query.shape, value.shape[-1]
    rows = batch * heads * targets
    return 2 * rows * key.shape[-2] * (width + out), rows * out * query.itemsize


def _attention_backward(args: Arguments) -> tuple[int, int]:
    # It works the scores out again, and then makes two products for each of the forward's.
    query, key, value = args[1:4]
    batch, heads, targets, width = query.shape
    scores = batch * heads * targets * key.shape[-2]
    return 2 * scores * (3 * width + 2 * value.shape[-1]), query.size + key.size + value.size


def _multi_head_attention(args: Arguments) -> tuple[int, int]:
    (batch, targets, width), (_, sources, _) = args[0].shape, args[1].shape
    return 4 * batch * width * (width * (targets + sources) + targets * sources), args[0].size


def _recurrent(weights: slice, passes: int = 1) -> Formula:
    """Every weight matrix meets every time step of every sequence once."""

    def count(args: Arguments) -> tuple[int, int]:
        x, matrices = args[0], [w for w in tensors(args[weights]) if len(w.shape) == 2]
        steps, hidden = prod(x.shape[:-1]), matrices[-1].shape[-1]
        results = steps * hidden * x.itemsize if passes == 1 else x.size + read(args[weights])
        return 2 * passes * steps * sum(w.elements for w in matrices), results

    return count


_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
#: By the name of an ATen operator, less any trailing underscore.
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "_addmm_activation"], _product(1)),
    "addbmm": _product(1, sums_batches=True),
    **dict.fromkeys(["mkldnn_linear", "_weight_int8pack_mm"], _linear),
    "_grouped_mm": _grouped_product,
    "convolution": _convolution,
    "_convolution": _convolution,
    "mkldnn_convolution": lambda args: _convolved(args[0], args[1], args[4], args[3], args[5]),
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTION},
    **{f"_scaled_dot_product_{name}_backward": _attention_backward for name in _ATTENTION},
    "_native_multi_head_attention": _multi_head_attention,
    "mkldnn_rnn_layer": _recurrent(slice(1, 3)),
    "mkldnn_rnn_layer_backward": _recurrent(slice(1, 3), passes=2),
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], _recurrent(slice(1, 2))),
    **dict.fromkeys(["_cudnn_rnn_backward", "miopen_rnn_backward"], _recurrent(slice(1, 2), 2)),
}


def may_be_heavy(name: str) -> bool:
    """Whether leaving this operator out could make the count far too low."""
    space, _, short = name.partition("::")
    if space in OWN:
        return bool(_HEAVY.search(short)) and not _LIGHT.search(short)
    return space not in _BOOKKEEPING


def hides_its_work(name: str) -> bool:
    """Whether it is a product with packed or sparse weights, whose shapes are not recorded."""
    return bool(_HEAVY.search(name) and _PACKED.search(name)) and may_be_heavy(name)
