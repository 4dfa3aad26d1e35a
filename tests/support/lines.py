"""Reading `Profile.lines`, and the invariants that it must keep."""

import numpy as np

from nbprof.model import schema
from nbprof.model.tree import parent_positions, without_children
from tests.support.checks import assert_adds_up


def line(profile, text, path=None):
    """The figures of the one line that has `text`, summed over its rows or in the one at `path`."""
    found = entries(profile, text, path)
    assert len(set(zip(found.file, found.line, strict=True))) == 1, found
    return found[["hits", *schema.LINE_FIGURES]].sum(min_count=1)


def children(profile, text, path):
    """What the children cost that the row at `path` called on the one line that has `text`."""
    found = entries(profile, text)[["file", "line"]].drop_duplicates().merge(profile.line_calls)
    return found[found.path == path][list(schema.LINE_FIGURES)].sum()


def entries(profile, text, path=None):
    lines = profile.lines if path is None else profile.lines[profile.lines.path == path]
    return lines[lines.source.fillna("").str.contains(text, regex=False)]


def assert_lines_add_up(profile):
    """The entry with no line is never negative, so this fails where lines claim too much."""
    assert_adds_up(profile)
    df, lines = profile.df, profile.lines
    assert list(lines) == list(schema.LINES)
    assert set(lines.path) <= set(df.path)
    assert not lines.duplicated(["path", "file", "line"]).any()
    assert not (lines[list(schema.LINE_FIGURES)] < 0).any().any()
    for name in schema.LINE_FIGURES:
        own = without_children(df[name].to_numpy(float), parent_positions(df))
        sums = lines.groupby("path")[name].sum().reindex(df.path, fill_value=0)
        np.testing.assert_allclose(sums, np.nan_to_num(own), atol=1e-5, err_msg=name)
        of_calls = profile.line_calls.groupby("path")[name].sum().reindex(df.path, fill_value=0)
        if "held" not in name:
            assert (of_calls.to_numpy() <= np.nan_to_num(df[name] - own) + 1e-5).all(), name
        unmeasured = set(df.path[df[name].isna()])
        assert lines[name].isna().tolist() == lines.path.isin(unmeasured).tolist(), name
