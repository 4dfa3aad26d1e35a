"""All that is needed to open what earlier versions stored.

`migration.py` brings their data up to date. The other modules are the names under which their
pickles look for classes, which is why this folder is on `nbprof.__path__`.
"""
