"""What differs on accelerators: host-device syncs and floating-point precision."""
