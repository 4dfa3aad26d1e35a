"""Only the module names under which stored pickles look for these classes."""
