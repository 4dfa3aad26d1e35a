"""Waiting for the GPUs, and holding their figures against their own allocators."""
