"""Rows for the methods of a model that are called from outside it, such as `encode`."""
