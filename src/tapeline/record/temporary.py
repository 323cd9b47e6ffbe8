"""A tape that lasts only as long as something needs it."""

import weakref
from typing import TypeVar

from tapeline.record import session
from tapeline.scratch import Scratch

User = TypeVar("User")


class TemporaryTape(Scratch):
    """Removed when it and all that it is kept for are gone, or else at exit."""

    def __init__(self) -> None:
        super().__init__(".tape", on_release=session.end_if_into)

    def keep_for(self, user: User) -> User:
        """As for a trace, which reads its files as questions come."""
        weakref.finalize(user, id, self)  # a finalizer keeps its arguments alive
        return user
