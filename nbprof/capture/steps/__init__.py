"""Seeing where a loop's steps end, and recording only some of them."""
