"""The memory of the whole process, what keeps it alive, and what is left after it runs out."""
