"""Totals by step and by section."""
