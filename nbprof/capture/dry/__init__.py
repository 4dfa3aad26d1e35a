"""Dry runs: what code would need, without computing or allocating. Imported when first used."""
