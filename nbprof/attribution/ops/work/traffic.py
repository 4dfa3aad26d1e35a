"""The bytes that operators without FLOPs read and write.

A recording has no outputs, so their sizes are worked out from the inputs. Each rule takes the
arguments, and raises if they are not as it expects.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import zip_longest
from math import prod

from nbprof.attribution.ops.work.operands import Arguments, Operand, Shape, read, tensors

Rule = Callable[[Arguments], int]

#: Operators that move nothing themselves: views, questions, and those that only call others.
PASSIVE = re.compile(
    r"""(_?(unsafe_|sparse_|nested_|reshape_|mkldnn_)?
    (view|reshape|alias|split|chunk|values|indices|transpose|size|stride|broadcast)(_\w+|s)?
    |as_strided|t|mT|mH|adjoint|numpy_T|matrix_H|permute|movedim|moveaxis|swap(axes|dims)
    |(un)?squeeze|(un)?flatten|ravel|expand(_as)?|select|slice(_inverse)?|narrow|unbind|unfold
    |(linalg_)?diagonal|(tensor_|[hvd])split|atleast_\dd|meshgrid|real|imag|_?conj|_neg_view
    |detach|lift(_fresh)?|resolve_(conj|neg)|c?(row|col)_indices|positive|coalesce
    |_make_dual|_unpack_dual|_fw_primal|_efficientzerotensor|rename|refine_names|align_(to|as)
    |_?(new_)?empty\w*|resize(_as)?|set(_data)?|record_stream|requires_grad|retain_grad|data
    |to|_to_copy|type_as|contiguous|clone|_?pin_memory|_autocast_\w+|item|_local_scalar_dense
    |(new_)?(zeros|ones|full)(_like)?|rand(n|int)?_like|scalar_tensor|(feature_)?(alpha_)?dropout
    |embedding(_bag|_backward)?|nll_loss(_nd|2d)?|_?is_\w+|_has_\w+|_use_\w+|\w+_(available|choice)
    |result_type|promote_types|can_cast|_nnz|_coalesced|(sparse|dense)_dim|dim|numel|sym_\w+
    |q_\w+|qscheme|_nested_(tensor|get)_\w+|_sparse_\w+_tensor\w*|_assert\w*|_version|output_nr)
    """,
    re.VERBOSE,
)
#: What other operators call to prepare their inputs and outputs.
HELPERS = ("copy", "fill", "zero")

_COMPARES = re.compile(r"eq|ne|[lg][te]|logical_\w+|isnan|isinf|signbit")
_BROADCASTS = re.compile(
    r"add|r?sub|mul|div|pow|where|(max|min)imum|addc(mul|div)|lerp|masked_fill|atan2|fmod|"
    r"remainder|floor_divide|bitwise_\w+|clamp\w*|complex|polar"
)


def elementwise(short: str, args: Arguments) -> int:
    """For an operator with no rule: its inputs, and one result like the largest of them."""
    inputs = tensors(args)
    if short.startswith("_foreach_"):
        return read(args) + sum(tensor.size for tensor in tensors(args[:1]))
    largest = max(inputs, key=lambda tensor: (tensor.elements, tensor.dtype != "bool"))
    elements, itemsize = largest.elements, largest.itemsize
    if (compares := _COMPARES.fullmatch(short)) or _BROADCASTS.fullmatch(short):
        axes = zip_longest(*(tensor.shape[::-1] for tensor in inputs), fillvalue=1)
        elements = prod(map(max, axes)) if elements else 0
        itemsize = 1 if compares else max(t.itemsize for t in inputs if t.shape or t is largest)
    return read(args) + elements * itemsize


def in_place(args: Arguments) -> int:
    return read(args) + sum(tensor.size for tensor in tensors(args[:1]))


def _reduction(args: Arguments, axes: Shape | None = None) -> int:
    x, *options = args
    if options and isinstance(options[0], Operand):
        return elementwise("maximum", args)
    axes = axes or next((option for option in options if isinstance(option, tuple)), ())
    gone = {axis % max(len(x.shape), 1) for axis in axes}
    kept = [length for axis, length in enumerate(x.shape) if gone and axis not in gone]
    return int(x.stored + prod(kept) * x.itemsize)


def _reduction_along_one(args: Arguments) -> int:
    return _reduction(args, (args[1],) if args[2:] and isinstance(args[1], int) else None)


def _resized(x: Operand, lengths: Shape, with_indices: bool = False) -> int:
    results = prod(x.shape[: -len(lengths)]) * prod(lengths)
    return x.stored + results * (x.itemsize + 8 * with_indices)


def _pooling(axes: int, with_indices: bool) -> Rule:
    def count(args: Arguments) -> int:
        x, kernel, stride, padding = args[:4]
        spread = ((values * axes)[:axes] for values in (kernel, stride or kernel, padding))
        lengths = (
            (length + 2 * pad - window) // step + 1
            for length, window, step, pad in zip(x.shape[-axes:], *spread, strict=True)
        )
        return _resized(x, tuple(lengths), with_indices)

    return count


def _rows(table: Operand, axis: int, count: int) -> int:
    return count * table.size // table.shape[axis] if table.elements else 0


def _scatter(touches: int, copies: bool) -> Rule:
    """(self, dim, index, source), whose places in `self` are written, or read and written."""

    def count(args: Arguments) -> int:
        target, _, index, source = args[:4]
        places = source.elements if len(index.shape) == 1 and source is not None else index.elements
        moved = places * target.itemsize * (touches + isinstance(source, Operand))
        return int(index.stored + moved + 2 * copies * target.size)

    return count


def _fused_optimizer(args: Arguments) -> int:
    # All but the gradients, which come second, are written back.
    lists = tuple(arg for arg in args if isinstance(arg, tuple))
    return 2 * read(lists) - read(lists[1:2])


def _unknown(args: Arguments) -> int:
    raise LookupError("its indices are not recorded, or its result depends on their values")


_FILLS = "fill zero normal uniform bernoulli random exponential geometric cauchy log_normal"
_SCATTERS = {"scatter": 1, "index_copy": 1, "scatter_add": 2, "scatter_reduce": 2, "index_add": 2}
_UPSAMPLING = "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d"

#: Rules that read lists of numbers, which cost more to get.
WITH_LISTS: dict[str, Rule] = {
    **dict.fromkeys(["sum", "nansum", "mean", "amax", "amin", "var", "std"], _reduction),
    **dict.fromkeys(["norm", "linalg_vector_norm", "count_nonzero"], _reduction),
    **{f"max_pool{n}d_with_indices": _pooling(n, with_indices=True) for n in (2, 3)},
    **{f"avg_pool{n}d": _pooling(n, with_indices=False) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": lambda args: _resized(args[0], args[1], True) for n in (2, 3)},
    **dict.fromkeys(
        ["_adaptive_avg_pool2d", "_adaptive_avg_pool3d"]
        + [f"upsample_{kind}" for kind in _UPSAMPLING.split()],
        lambda args: _resized(args[0], args[1]),
    ),
}
#: By the name of an ATen operator.
RULES: dict[str, Rule] = {
    **WITH_LISTS,
    **dict.fromkeys(["max", "min", "argmax", "argmin", "any", "all", "prod"], _reduction_along_one),
    **{f"{name}_": lambda args: args[0].size for name in _FILLS.split()},
    "copy_": lambda args: args[0].size + args[1].stored,
    "cat": lambda args: read(args[:1]) + sum(tensor.size for tensor in args[0]),
    "_foreach_norm": read,
    **dict.fromkeys(["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"], read),
    # Lookups read only what they pick.
    "index_select": lambda args: args[2].stored + 2 * _rows(args[0], args[1], args[2].elements),
    "gather": lambda args: args[2].stored + 2 * args[2].elements * args[0].itemsize,
    **dict.fromkeys(
        ["_embedding_bag", "_embedding_bag_forward_only"],
        lambda args: read(args[1:]) + _rows(args[0], 0, args[1].elements + args[2].elements),
    ),
    "embedding_dense_backward": lambda args: (
        read(args) + args[2] * args[0].shape[-1] * args[0].itemsize
    ),
    **dict.fromkeys(
        ["nll_loss_forward", "nll_loss2d_forward"],
        lambda args: args[1].stored + args[1].elements * args[0].itemsize,
    ),
    **dict.fromkeys(
        ["nll_loss_backward", "nll_loss2d_backward"], lambda args: args[1].size + args[2].stored
    ),
    **{name: _scatter(touches, copies=True) for name, touches in _SCATTERS.items()},
    **{f"{name}_": _scatter(touches, copies=False) for name, touches in _SCATTERS.items()},
    **dict.fromkeys(["index", "index_put_", "_index_put_impl_", "masked_select"], _unknown),
    **{f"_fused_{name}_": _fused_optimizer for name in ("adam", "adamw", "sgd", "adagrad")},
}
