from nbprof.torchprof.events import Events

__all__ = ["Events"]
