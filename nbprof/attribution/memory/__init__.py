"""Allocations by row: their peaks, what is held, and the blocks that forecasts replay."""
