"""What torch decides in C++ for CUDA tensors: autocast's dtypes, and which kernel does a job.

These kernels sit under a dispatch key that torch leaves unused, above autograd, and that only the
threads of a dry run have switched on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbprof.capture.backend.dry import attention
from nbprof.capture.backend.dry.hollow import GPU, mapped
from nbprof.capture.backend.hooks.replace import replace

aten = torch.ops.aten
_native: Any = torch._C
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _native._parse_dispatch_key(_KEY_NAME)

#: The operators that CUDA's autocast changes, by what it does, as in ATen/autocast_mode.h.
POLICIES = {
    "lower": """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
        conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
        addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
        scaled_dot_product_attention""",
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
        softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
        cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d
        _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm""",
    "float32 result": """prod softmax log_softmax cumprod cumsum linalg_vector_norm
        linalg_matrix_norm sum""",
    "widest": """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
        scatter_add""",
}


@contextmanager
def switched_on() -> Iterator[None]:
    """Have this thread's operators pass through the installed kernels."""
    _native._dispatch_tls_set_dispatch_key_included(_KEY, True)
    try:
        yield
    finally:
        _native._dispatch_tls_set_dispatch_key_included(_KEY, False)


def install(undo: ExitStack, capability: tuple[int, int]) -> None:
    """Follow the rules for a GPU of this compute capability, until `undo` closes."""
    others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    undo.callback(others._destroy)
    undo.callback(library._destroy)
    others.m.fallback(_KEY_NAME, torch.library.fallthrough_kernel)  # type: ignore[union-attr]
    kernels: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: partial(attention.on_gpu, capability),
        aten.softmax.int: partial(_softmax, aten.softmax.int),
        aten.log_softmax.int: partial(_softmax, aten.log_softmax.int),
    }
    if hasattr(aten, "_fused_rms_norm_backward"):
        kernels[aten.rms_norm.default] = _rms_norm
    policies = {op: policy for policy, names in POLICIES.items() for op in _autocast_ops(names)}
    autocast, clear = _Autocast(), torch.clear_autocast_cache

    def clear_both() -> None:
        autocast.weights.clear()
        clear()

    replace(undo, torch, "clear_autocast_cache", clear_both)
    for op in policies.keys() | kernels.keys():
        kernel = partial(autocast.call, op, policies.get(op), kernels.get(op, op))
        library.impl(op, kernel, _KEY_NAME)


def _autocast_ops(names: str) -> Iterator[Any]:
    """The overloads that this torch casts."""
    for packet in filter(None, (getattr(aten, name, None) for name in names.split())):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if _native._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
                _native.DispatchKey.AutocastCUDA
            ):
                yield op


def _is_cast(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return is_float and tensor.device.type == GPU.type


class _Autocast:
    def __init__(self) -> None:
        #: Each weight and its narrow copy, by its id, until the outermost region ends.
        self.weights: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, op: Any, policy: str | None, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tensors: list[Tensor] = []
        mapped(args, tensors.append)
        with _native.DisableTorchFunction():
            if not any(tensor.device.type == GPU.type for tensor in tensors):
                kernel = op
            elif policy and torch.is_autocast_enabled("cuda"):
                args, kwargs = self._cast(op, policy, tensors, args, kwargs)
            with _native._ExcludeDispatchKeyGuard(_native.DispatchKeySet(_KEY)):
                return kernel(*args, **kwargs)

    def _cast(self, op: Any, policy: str, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("cuda")
        if policy == "float32 result":
            position = [formal.name for formal in op._schema.arguments].index("dtype")
            is_open = len(args) <= position and kwargs.get("dtype") is None and _is_cast(args[0])
            return args, kwargs | {"dtype": torch.float32} if is_open else kwargs
        has_float32 = any(_is_cast(t) and t.dtype is torch.float32 for t in tensors)
        if policy == "float32" or (policy == "widest" and has_float32):
            dtype = torch.float32
        return mapped(args, partial(self._converted, dtype)), kwargs

    def _converted(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        if not _is_cast(tensor) or tensor.dtype is dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
        if not (is_weight and tensor.dtype is torch.float32 and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if id(tensor) not in self.weights:
            with torch.enable_grad():
                self.weights[id(tensor)] = tensor, tensor.to(dtype)
        return self.weights[id(tensor)][1]


def _softmax(op: Any, tensor: Tensor, dim: int, dtype: Any = None) -> Any:
    """From float16, and only from that, CUDA's kernel widens its input as it reads."""
    if tensor.dtype is torch.float16 and dtype is torch.float32:
        return _WideningSoftmax.apply(tensor, dim)
    return op(tensor, dim, dtype)


class _WideningSoftmax(torch.autograd.Function):
    """Keeps only its float32 result. In backward, CUDA multiplies that by the gradient first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int) -> Tensor:
        result = torch.empty_like(tensor, dtype=torch.float32).copy_(tensor)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (gradient * ctx.saved_tensors[0]).half(), None


def _rms_norm(tensor: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != tensor.dtype:
        return aten.rms_norm.default(tensor, shape, weight, eps)
    return _FusedRmsNorm.apply(tensor, weight, len(shape))


class _FusedRmsNorm(torch.autograd.Function):
    """One kernel that keeps its input and a number for each row. Off CUDA it is five."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, weight: Tensor | None, axes: int) -> Tensor:
        statistics = tensor.new_empty(tensor.shape[:-axes], dtype=torch.float32)
        ctx.save_for_backward(tensor, weight, statistics)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        tensor, weight, _ = ctx.saved_tensors
        return gradient * tensor, weight.clone() if ctx.needs_input_grad[1] else None, None
