"""Telling a library's source file from the user's, by the name that a profile has for it."""


def is_library(file: str) -> bool:
    """Whether it is in an installed package. A redacted name still tells."""
    return "site-packages" in file or "dist-packages" in file
