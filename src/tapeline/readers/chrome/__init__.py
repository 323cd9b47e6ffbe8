"""Reads Chrome trace-event JSON into Events.

Bytes (`source`) become batches of events (`document`), those become columns (`records`), and
`trace` has the other modules work out spans, threads, stacks, links and memory from the columns.
"""
