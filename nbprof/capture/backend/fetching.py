"""Where a DataLoader does its work, which is all private to torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch, pin_memory, worker


class Place(NamedTuple):
    """An attribute of a class or a module."""

    owner: Any
    name: str


#: Makes a loader's iterator, and starts its workers.
START = Place(DataLoader, "_get_iterator")
#: Give an iterator's next batch, in the process that loops over it.
NEXT_BATCH = (
    Place(dataloader._SingleProcessDataLoaderIter, "_next_data"),
    Place(dataloader._MultiProcessingDataLoaderIter, "_next_data"),
)
#: Read a batch's samples and collate them. A fetcher has a `dataset` and a `collate_fn`.
FETCH = (Place(fetch._MapDatasetFetcher, "fetch"), Place(fetch._IterableDatasetFetcher, "fetch"))
#: Calls an iterable dataset's `__iter__`.
BEGIN_DATASET = Place(fetch._IterableDatasetFetcher, "__init__")
PIN = Place(pin_memory, "pin_memory")
#: All that a worker process runs.
WORKER_LOOP = Place(worker, "_worker_loop")

#: The named range that an iterator opens round each batch begins with this.
RANGE_LABEL = "enumerate(DataLoader)#"
#: A module is called through this attribute, if it has one. Copies and pickles leave it out.
CALL_SLOT = "_compiled_call_impl"


def unslotted_call(module: nn.Module) -> Callable[..., Any]:
    """What calling the module would run if the module itself had nothing in its call slot."""
    shared = getattr(type(module), CALL_SLOT)
    return module._call_impl if shared is None else shared.__get__(module)


def is_torchs_worker_loop(function: Any) -> bool:
    """Whether no other library has put its own function there."""
    return getattr(function, "__globals__", None) is vars(worker)


def run_worker_loop(
    loop: Callable[..., None], arguments: list[Any], wrap_results: Callable[[Any], Any]
) -> None:
    """Run it with a stand-in for the queue into which it puts each batch's index and data."""
    position = list(inspect.signature(loop).parameters).index("data_queue")
    arguments[position] = wrap_results(arguments[position])
    loop(*arguments)


def is_awaited(iterator: Any, index: int) -> bool:
    """Whether the loop has yet to receive the batch with this index from the workers."""
    return index in iterator._task_info


def workers_of(iterator: Any) -> int:
    return int(getattr(iterator, "__dict__", {}).get("_num_workers") or 0)


def made(loader: Any, iterator: Any) -> bool:
    """Whether the iterator is this loader's. It keeps no reference to tell by."""
    own, theirs = vars(loader), getattr(iterator, "__dict__", {})
    sampler = own.get("sampler") if own.get("batch_sampler") is None else own["batch_sampler"]
    return (
        sampler is theirs.get("_index_sampler")
        and own.get("dataset") is theirs.get("_dataset")
        and own.get("num_workers") == theirs.get("_num_workers")
    )
