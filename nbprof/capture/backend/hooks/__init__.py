"""What is replaced in torch for the length of a capture. All of it is torch's private API."""
