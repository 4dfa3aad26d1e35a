"""torchprof's interface on nbprof's engine: `import nbprof.torchprof as torchprof`."""

from nbprof.integrations.torchprof import LatencyObserver, Profile, Trace

__all__ = ["LatencyObserver", "Profile", "Trace"]
