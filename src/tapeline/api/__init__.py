"""The public classes and functions. They wire the rest together, and compute nothing."""
