"""Following the lines of Python that run, for `lines=True`."""
