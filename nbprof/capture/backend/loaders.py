"""What a DataLoader's or an optimizer's row says of it, which decides the advice for a slow one."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset, default_collate

_MAX_WRAPPERS = 4


def describe(iterator: Any) -> str | None:
    """Such as "Subset(TensorDataset), num_workers=0". It reads torch's private attributes."""
    state = getattr(iterator, "__dict__", {})
    dataset, names = state.get("_dataset"), list[str]()
    while dataset is not None and len(names) < _MAX_WRAPPERS:
        names.append(type(dataset).__name__)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")
    if not names:
        return None
    text = f"{'('.join(names)}{')' * (len(names) - 1)}, num_workers={state.get('_num_workers')}"
    if state.get("_persistent_workers"):
        text += ", persistent_workers=True"
    if isinstance(state["_dataset"], IterableDataset):
        text += ", iterable=True"
    if (collate := state.get("_collate_fn")) is not default_collate:
        text += f", collate_fn={getattr(collate, '__name__', type(collate).__name__)}"
    return text


def describe_optimizer(optimizer: Any) -> str | None:
    """Either "fused=True" or "fused=False", if the optimizer has that option."""
    defaults = getattr(optimizer, "__dict__", {}).get("defaults")
    if isinstance(defaults, dict) and "fused" in defaults:
        return f"fused={bool(defaults['fused'])}"
    return None
