"""What ties the processes of a distributed job together.

`calls` finds one rank's collectives, and with `blocking` its sends and receives. `matching`
pairs those of all ranks, with `clocks` and `timing`. `waits` and `gaps` say what follows from that,
and `loading` applies it to a loaded trace. `latest` has only a rank's last calls, for a hang.
"""
