"""The table as CSV."""
