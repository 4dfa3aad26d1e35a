"""Chrome traces: torch.profiler's are read, and ours are written for Perfetto."""
