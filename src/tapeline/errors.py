"""The errors that tapeline raises. Each message names the cause and the remedy."""

from tapeline.escaping import printable

SHORT_OF_MEMORY = (
    "There is too little memory for that. Use `summary` or `top` on a tape, which need least, "
    "or a machine with more. To record less, pass --steps to `run`."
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
