"""Which kernel `scaled_dot_product_attention` takes on a CUDA GPU, as in torch's sdp_utils.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
#: The memory-efficient kernel wants the rows of a mask aligned to so many elements.
_MASK_ALIGNMENT = 8


def on_gpu(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The operator, for a GPU of this compute capability."""
    parts, switches, scale = (query, key, value), torch.backends.cuda, options.get("scale")
    is_dense = all(x.ndim == 4 and x.stride(-1) == 1 and x.numel() for x in parts)
    if is_dense and len({(x.shape[0], x.dtype) for x in parts}) == 1:
        is_half = query.dtype is torch.float16 or (
            query.dtype is torch.bfloat16 and capability >= (8, 0)
        )
        widths, is_grouped = {x.shape[-1] for x in parts}, query.shape[1] != key.shape[1]
        if (
            switches.flash_sdp_enabled()
            and is_half
            and capability >= (8, 0)
            and attn_mask is None
            and len(widths) == 1
            and max(widths) <= 256
            and (options.get("enable_gqa") or not is_grouped)
            and not (is_causal and query.shape[2] != key.shape[2])
        ):
            flash = aten._scaled_dot_product_flash_attention
            return flash(*parts, dropout_p, is_causal, scale=scale)[0]
        alignment = 8 if is_half else 4 if capability >= (8, 0) else 1
        if (
            switches.mem_efficient_sdp_enabled()
            and (is_half or query.dtype is torch.float32)
            and not is_grouped
            and not any(width % alignment for width in widths)
        ):
            bias = None if attn_mask is None else _aligned(_additive(attn_mask, query), query, key)
            trains = torch.is_grad_enabled() and any(x.requires_grad for x in parts)
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(*parts, bias, trains, dropout_p, is_causal, scale=scale)[0]
    bias = None if attn_mask is None else _additive(attn_mask, query)
    return aten._scaled_dot_product_attention_math(*parts, bias, dropout_p, is_causal, **options)[0]


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, query.new_full((), float("-inf")))


def _aligned(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if bias.stride(-1) != 1 or any(stride % _MASK_ALIGNMENT for stride in bias.stride()[:-1]):
        width = bias.shape[-1]
        padding = _MASK_ALIGNMENT - width % _MASK_ALIGNMENT
        bias = torch.nn.functional.pad(bias, (0, padding))[..., :width]
    return bias.expand(*query.shape[:3], key.shape[2])
