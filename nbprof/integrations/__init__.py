"""Adapters that bring the engine to other tools."""
