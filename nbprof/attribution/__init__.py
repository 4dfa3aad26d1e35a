"""Charges a recording's time, kernels and memory to rows. Live capture and traces share it."""
