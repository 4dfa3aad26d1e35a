"""The changes that nbprof knows."""

from __future__ import annotations

from nbprof.tuning.change import Change
from nbprof.tuning.changes.compiling import Compile, CompileBlocks
from nbprof.tuning.changes.models import Autocast, Checkpoint, FusedAttention, NoGrad
from nbprof.tuning.changes.settings import TF32, CudnnBenchmark, FewerThreads, MoreThreads
from nbprof.tuning.changes.tensors import ChannelsLast, FusedOptimizer

#: In the order in which they are tried and applied. Compiling takes the longest, so it is last.
BUILT_IN: tuple[type[Change], ...] = (
    NoGrad,
    FusedAttention,
    FusedOptimizer,
    TF32,
    ChannelsLast,
    Autocast,
    CudnnBenchmark,
    FewerThreads,
    MoreThreads,
    Checkpoint,
    CompileBlocks,
    Compile,
)
