"""The verbs of the `tapeline` command."""
