"""Damages traces in ways that know their structure, and asks each one everything.

`make fuzz ARGS="--seconds 600"` searches. A fault is printed with its seed, and
`--seed N --cases 1` runs that case again.
"""
