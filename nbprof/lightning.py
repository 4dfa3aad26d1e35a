"""nbprof as a Lightning profiler: `Trainer(profiler=ModuleProfiler())`."""

from nbprof.integrations.lightning import ModuleProfiler

__all__ = ["ModuleProfiler"]
