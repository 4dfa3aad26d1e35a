"""Totals by operator and by kernel."""
