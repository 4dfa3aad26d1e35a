"""The roofline in `nbprof` and `nbprof show`."""

from __future__ import annotations

import sys
from argparse import Namespace

from nbprof.cli.parsers import wants_roofline
from nbprof.model.data import ProfileData
from nbprof.result import Profile
from nbprof.ui import markdown, text
from nbprof.ui.features.roofline import in_full


def keep_limits(profile: Profile, options: Namespace) -> None:
    """Raises `ProfileError` if a roofline is wanted and the profile cannot have one."""
    if wants_roofline(options):
        profile.roofline(options.peak_flops, options.bandwidth, keep=True)


def render(profile: ProfileData, options: Namespace) -> str:
    listing, remarks = in_full(profile, options.depth)
    if options.markdown:
        return "\n\n".join([markdown.render_listing(listing), *remarks])
    return "\n".join([text.render_listing(listing, sys.maxsize), "", *remarks])
