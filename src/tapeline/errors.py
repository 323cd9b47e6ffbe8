"""The errors that tapeline raises. Each message names the cause and the remedy."""


class Error(Exception):
    """The base of every error that tapeline raises."""


class RecordingError(Error, RuntimeError):
    """A recording cannot start, stop or be changed as asked."""


class ArgumentError(Error, ValueError):
    """An option, argument or query is wrong."""


class TraceError(Error):
    """A trace cannot be read or written."""
