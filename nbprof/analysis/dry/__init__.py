"""What a dry run tells of a GPU: whether it fits, and how long a step takes at least."""
