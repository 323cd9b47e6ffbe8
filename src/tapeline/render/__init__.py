"""Turns an analysis's rows into text."""
