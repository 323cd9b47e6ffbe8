"""Writes a trace in other tools' formats."""
