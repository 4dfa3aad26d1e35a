"""Kineto, torch's event recorder: starting it, stopping it, and its events as arrays."""
