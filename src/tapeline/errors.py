"""The errors that tapeline raises. Each message names the cause and the remedy."""

from tapeline.escaping import printable

SHORT_OF_MEMORY = (
    "There is too little memory for that. Ask about less, with --steps or --process, "
    "or use a machine with more."
)


class Error(Exception):
    """The base of every error that tapeline raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RecordingError(Error, RuntimeError):
    """A recording cannot start, stop or be changed as asked."""


class ArgumentError(Error, ValueError):
    """An option, argument or query is wrong."""


class TraceError(Error):
    """A trace cannot be read or written."""
