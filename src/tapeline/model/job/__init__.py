"""What ties the processes of a distributed job together.

`identity` says which processes are ranks, and `calls` finds one rank's collectives. `matching`
pairs those of all ranks, with `clocks` and `timing`. `waits` and `gaps` say what follows from that,
and `whole` applies it to a loaded trace.
"""
