"""The error type of nbprof's own failures."""


class ProfileError(Exception):
    """nbprof could not do what was asked. Errors of the profiled code are never wrapped in it."""
