"""The module names under which stored pickles look for classes. It is on `nbprof.__path__`."""
