"""Connects a recording to Python, to torch and to devices."""
