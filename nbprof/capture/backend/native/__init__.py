"""The recorder in C++, which is compiled once for the installed torch."""
