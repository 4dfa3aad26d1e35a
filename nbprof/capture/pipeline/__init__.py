"""The inside of each DataLoader: its row, and the time of its stages, in workers too."""
