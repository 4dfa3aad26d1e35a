"""Runs torch on tensors that have shapes and no memory. Only a dry run imports this."""
