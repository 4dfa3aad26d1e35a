"""The invariants that every profile must keep."""

import numpy as np

from nbprof import schema


def rows(profile):
    return profile.df.set_index("path")


def assert_adds_up(profile):
    df = profile.df
    assert list(df.index) == list(range(len(df)))
    assert df.path.is_unique
    assert df.path[0] == schema.ROOT
    assert df.parent.isna().tolist() == [True] + [False] * (len(df) - 1)
    assert set(df.kind) <= set(schema.KINDS)

    open_paths = []
    for path, parent, depth in zip(df.path, df.parent, df.depth, strict=True):
        assert depth <= len(open_paths)
        del open_paths[depth:]
        assert depth == 0 or open_paths[-1] == parent, f"{path} is out of tree order"
        open_paths.append(path)

    def of_children(column):
        return df.groupby("parent")[column].sum().reindex(df.path, fill_value=0).to_numpy()

    for device in schema.DEVICES:
        total, own, forward, backward = (
            df[f"{device}{part}_ms"] for part in ("", "_self", "_fwd", "_bwd")
        )
        close = {"rtol": 1e-9, "atol": 1e-6}
        np.testing.assert_allclose(own + of_children(f"{device}_ms"), total, **close)
        np.testing.assert_allclose(forward + backward, total, **close)
        for part in ("alloc", "freed", "at_peak"):
            column = f"{device}_{part}_bytes"
            assert not (of_children(column) > df[column] * (1 + 1e-9)).any(), column
    assert not (df[list(schema.METRICS)] < 0).any().any()
