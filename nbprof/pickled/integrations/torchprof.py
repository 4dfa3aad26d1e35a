from nbprof.torchprof import LatencyObserver, Profile, Trace, _Figures

__all__ = ["LatencyObserver", "Profile", "Trace", "_Figures"]
