"""Turns the bytes of a tape, or of another tool's trace, into `Events`."""
