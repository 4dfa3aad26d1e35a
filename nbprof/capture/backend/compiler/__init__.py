"""Hooks on torch.compile, and readers of what dynamo and Inductor make. They know no rows."""
