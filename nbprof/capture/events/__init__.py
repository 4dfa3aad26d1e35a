"""What only torch itself sees: backward nodes, allocations, operators and kernels."""
