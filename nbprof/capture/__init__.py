"""Live recording: the only part of nbprof that touches torch."""
