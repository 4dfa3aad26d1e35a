"""The rows inside torch.compile: which module each kernel came from, and what was compiled."""
