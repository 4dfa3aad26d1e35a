"""The names of what holds memory, whose keys are strings, and the files of its lines."""

from __future__ import annotations

from dataclasses import replace

from nbprof.formats.redaction.code import blank_code
from nbprof.formats.redaction.paths import relative_path
from nbprof.formats.redaction.text import blank_names
from nbprof.model.memory import Holder, MemoryCauses, PostMortem


def _holder(holder: Holder) -> Holder:
    return replace(holder, name=blank_code(holder.name))


def blank_causes(causes: MemoryCauses, files: dict[str, str]) -> MemoryCauses:
    """`files` has the names that were chosen for the profile's files."""
    if found := causes.untracked:
        file = found.file and (files.get(found.file) or relative_path(found.file))
        found = replace(found, file=file, holder=found.holder and _holder(found.holder))
    return replace(causes, holders=list(map(_holder, causes.holders)), untracked=found)


def blank_post_mortem(account: PostMortem | None) -> PostMortem | None:
    return account and replace(
        account,
        place=account.place and relative_path(account.place),
        held=[replace(held, detail=blank_names(held.detail)) for held in account.held],
        remedy=blank_names(account.remedy),
    )
