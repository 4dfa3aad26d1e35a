"""Trials of changes to the user's code: `nbprof.tune` and `%%modprof --tune`."""
