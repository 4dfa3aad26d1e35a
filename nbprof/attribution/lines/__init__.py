"""Totals by line of source code."""
