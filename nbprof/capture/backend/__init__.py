"""All use of torch's private API: its hooks, Kineto and each kind of device."""
