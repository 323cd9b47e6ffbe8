"""What the reader refuses. Each limit is far above anything that a real writer makes."""

NESTING = 200
STACK_FRAMES = 300  # not refused, but cut: whole stacks cost the square of their depth
EVENT_BYTES = 64 << 20
EXPANSION = 400
EXPANSION_GRACE_BYTES = 32 << 20


class Refusal(Exception):
    """Says what is wrong with a file, as the rest of a sentence that starts with its path."""


class NotATrace(Refusal):
    """The file is something else, which in a folder is no reason to stop."""


def too_deep() -> Refusal:
    return Refusal(f"nests JSON more than {NESTING} levels deep, which is the limit. Flatten it.")


def too_large() -> Refusal:
    return Refusal(
        f"has an event over {EVENT_BYTES >> 20} MiB, which is the limit. "
        "Shorten its arguments, or look for a bracket that is never closed."
    )


def expands_too_much() -> Refusal:
    return Refusal(
        f"expands to over {EXPANSION} times its size, which is the limit. "
        "If you trust it, unpack it with gunzip first."
    )
