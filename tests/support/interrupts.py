"""Pressing Stop at a chosen place."""

import _thread
import functools
import sys


def stop_in(function, skip=0):
    """Interrupt the main thread in nbprof's `function` or `module.function`, after `skip` calls."""
    calls = 0

    def watch(frame, event, _):
        nonlocal calls
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        if event == "call" and name.startswith("nbprof.") and name.endswith(f".{function}"):
            calls += 1
            if calls > skip:
                sys.setprofile(None)
                # Sent as the reference is dropped, so that it arrives after this frame has gone.
                last_act = _OnRelease()  # noqa: F841

    sys.setprofile(watch)


class _OnRelease:
    __del__ = staticmethod(functools.partial(_thread.interrupt_main))
