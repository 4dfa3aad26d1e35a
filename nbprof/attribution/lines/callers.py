"""Which line called each module, so that a child's cost can be shown on that line."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.attribution.lines.owners import BACKWARD, NO_LINE, Site, Sites
from nbprof.model.source_files import is_library


def _outward(sites: Sites, number: int) -> Iterator[Site]:
    """A site, then the one that called its module, and so on."""
    while number != NO_LINE:
        yield (site := sites.by_number[number])
        number = site.caller


def caller_of(sites: Sites, home: int, running: int) -> int:
    """The `Site.caller` of a function that starts in `home` while the site `running` is on.

    A helper, and a module that recurses, keep the caller of the call that they are part of.
    """
    if home == BACKWARD:
        return NO_LINE
    return next((site.caller for site in _outward(sites, running) if site.home == home), running)


def calling_sites(sites: Sites, number: int, *, claimed: bool) -> Iterator[tuple[Site, str]]:
    """The sites that led to the work under site `number`, each with its column `spent_in`."""
    spent_in = "library"
    for at, site in enumerate(_outward(sites, number)):
        is_users = not is_library(site.file)
        yield site, "user" if is_users and claimed and at == 0 else spent_in
        if is_users:
            spent_in = "user"
