"""Follows the storages of meta tensors, and changes nothing that the code can see."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nbprof.capture.backend.dry import modes
from nbprof.capture.backend.dry.hollow import mapped
from nbprof.capture.backend.dry.ledger import Block, Ledger

aten = torch.ops.aten
_native: Any = torch._C


class MetaBlocks(TorchDispatchMode):
    """Logs each as a block on the host."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self._blocks: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        undo.callback(setattr, self.ledger, "is_open", False)
        modes.add_dispatch_mode(undo, self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _native.DisableTorchFunction():
            mapped(args, self.locate)
        result = op(*args, **(kwargs or {}))
        with _native.DisableTorchFunction():
            mapped(result, lambda tensor: self.locate(tensor, is_older=False))
        return result

    def locate(self, tensor: Tensor, *, is_older: bool = True) -> tuple[Tensor, Block] | None:
        """A meta tensor and its block, for `storage.imagined`."""
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not (is_plain and tensor.is_meta and _native._has_storage(tensor)):
            return None
        if (block := self._blocks.get(storage := tensor.untyped_storage())) is None:
            block = Block(self.ledger, storage.nbytes(), "cpu", is_older=is_older)
            self._blocks[storage] = block
        return tensor, block


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The host's fused kernel, where the host would take it. The meta device has none."""
    parts = query, key, value
    is_dense = all(x.ndim == 4 and x.stride(-1) == 1 and x.numel() for x in parts)
    if (
        is_dense
        and torch.backends.cuda.flash_sdp_enabled()
        and len({(x.shape[0], x.shape[-1], x.dtype) for x in parts}) == 1
        and (query.shape[1] == key.shape[1] or options.get("enable_gqa"))
        and not (dropout_p or (attn_mask is not None and attn_mask.requires_grad))
    ):
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*parts, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
    whole = aten.scaled_dot_product_attention.default
    key_name = _native.DispatchKey.CompositeImplicitAutograd
    return whole._op_dk(key_name, *parts, attn_mask, dropout_p, is_causal, **options)
