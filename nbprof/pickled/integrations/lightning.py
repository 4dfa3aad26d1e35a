from nbprof.lightning import ModuleProfiler, _StopOnException

__all__ = ["ModuleProfiler", "_StopOnException"]
