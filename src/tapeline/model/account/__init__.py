"""The account of time: who spent each moment, on what, and for which unit of work.

Every ranking, finding and comparison is a sum over it. It has three measures, which are never
added to one another:

- A thread's time, `ns`, adds up to the thread's life. `threads` derives it.
- A unit's elapsed time, `elapsed_ns`, adds up to the unit's length. `elapsed` derives it.
- A device's time adds up to its kernels, copies and fills. `Window.device_time` has it.

`tally` sums the first two, and spreads the time between operators over the samples.
"""
