"""Folders that go when the last process that uses them has ended, however it ended.

A folder holds a claim for its maker: an empty file whose name identifies the process. It also holds
a lock, which forked children inherit and other containers can see. Where no lock holds, each forked
child gets a claim of its own. Whoever finds neither a lock nor a live claim removes the folder.
"""

import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Self

from tapeline import system
from tapeline.scratch import locks, owners

_NAME = re.compile(r"\.?tapeline-\w+\.\w+")
_CLAIM, _GIVEN_UP = ".claim", ".given-up"
_LOCK = "lock"


class Scratch:
    """A private folder at `path`, until `release`, garbage collection or the exit.

    It lies in the temporary folder, or else `within` another, with a link from the temporary one.
    """

    def __init__(
        self,
        suffix: str,
        within: str | None = None,
        on_release: Callable[[str], None] | None = None,
    ) -> None:
        """`on_release` gets the path, in each process that gives it up."""
        sweep()
        if within:
            sweep(within)
        prefix = ".tapeline-" if within else "tapeline-"
        hold = _Hold(os.path.abspath(tempfile.mkdtemp(suffix, prefix, within)))
        self.path = os.path.join(hold.folder, os.path.basename(hold.folder))
        self.release = weakref.finalize(self, _release, hold, on_release, self.path)
        hold.take()
        os.mkdir(self.path, 0o700)
        if within:
            with contextlib.suppress(OSError):
                os.symlink(hold.folder, _link_to(hold.folder))
        _at_multiprocessing_exit(self, self.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def sweep(folder: str | None = None) -> None:
    """Remove what this user's ended processes left, by default in the temporary folder."""
    with contextlib.suppress(OSError):
        # Elsewhere, one that is not hidden is a copy that somebody wanted.
        start, folder = "." if folder else "", folder or _temporary_folder()
        for name in os.listdir(folder):
            if not (name.startswith(start) and _NAME.fullmatch(name)):
                continue
            with contextlib.suppress(OSError):
                path = os.path.join(folder, name)
                if not _is_mine(path, stat.S_ISLNK):
                    _remove_if_unused(path)
                elif os.path.basename(target := os.readlink(path)) == name:
                    _remove_if_unused(target)
                    if not os.path.lexists(target):
                        os.remove(path)


class _Hold:
    """This process's part in a folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._claim = ""
        self._unlock: Callable[[], object] | None = None
        self._for_child: dict[int, str] = {}  # by the thread that forks

    def take(self) -> None:
        self._claim = self._new_claim()
        self._unlock = locks.hold(os.path.join(self.folder, _LOCK))
        _holds.add(self)

    def give_up(self) -> None:
        _holds.discard(self)
        if self._unlock:
            self._unlock()
        with contextlib.suppress(OSError):
            if self._claim:
                os.rename(self._claim, self._claim + _GIVEN_UP)
        self._remove_if_last()
        if os.path.lexists(self.folder):  # as when a DataLoader's workers are still to be ended
            _at_multiprocessing_exit(None, self._remove_if_last)

    def _remove_if_last(self) -> None:
        with contextlib.suppress(OSError):
            _remove_if_unused(self.folder)
            if not os.path.lexists(self.folder) and os.path.islink(link := _link_to(self.folder)):
                os.remove(link)

    def before_fork(self) -> None:
        # Under the parent's name for now, as the parent may end before the child gets to run.
        if not self._unlock:
            self._for_child[threading.get_ident()] = self._new_claim()

    def in_child(self) -> None:
        self._claim = ""
        if made := self._for_child.pop(threading.get_ident(), None):
            self._claim = self._claim_path()
            os.rename(made, self._claim)

    def _claim_path(self) -> str:
        name = f"{owners.this_process()}.{os.urandom(4).hex()}.{os.path.basename(self.folder)}"
        return os.path.join(self.folder, name + _CLAIM)

    def _new_claim(self) -> str:
        path = self._claim_path()
        open(path, "xb").close()
        return path


_holds: set[_Hold] = set()


def _release(hold: _Hold, on_release: Callable[[str], None] | None, path: str) -> None:
    try:
        if on_release:
            on_release(path)
    finally:
        hold.give_up()


def _at_multiprocessing_exit(owner: object, action: Callable[[], object]) -> None:
    """That comes after its children have ended, and also in one of them, which skips atexit."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(owner, action, exitpriority=-sys.maxsize)


def _temporary_folder() -> str:
    """`tempfile` would remember its answer, and the program may yet set TMPDIR."""
    chosen = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    finally:
        tempfile.tempdir = chosen


def _link_to(folder: str) -> str:
    return os.path.join(tempfile.gettempdir(), os.path.basename(folder))


def _is_mine(path: str, is_kind: Callable[[int], bool]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(path)
        is_users = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
        return is_users and is_kind(status.st_mode)
    return False


def is_unused(folder: str) -> bool:
    """Whether every process that had a part in it is known to be done with it."""
    claims = _claims_in(folder)
    is_locked = locks.is_held(os.path.join(folder, _LOCK))
    # With no claim at all, it is being made, or is a copy, or is not tapeline's.
    if is_locked or not claims:
        return False
    for claim in claims:
        owner, is_given_up = claim.partition(".")[0], claim.endswith(_GIVEN_UP)
        has_ended = None if is_given_up else owners.has_ended(owner)
        if has_ended is None:
            has_ended = is_given_up if is_locked is None else owners.shares_locks(owner, folder)
        if not has_ended:
            return False
    return True


def _claims_in(folder: str) -> list[str]:
    ending = os.path.basename(folder) + _CLAIM
    return [name for name in os.listdir(folder) if name.removesuffix(_GIVEN_UP).endswith(ending)]


def _remove_if_unused(folder: str) -> None:
    if not (_is_mine(folder, stat.S_ISDIR) and is_unused(folder)):
        return
    # The claims go last, so that a removal that is cut short is taken up again.
    for name in set(os.listdir(folder)) - set(_claims_in(folder)):
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _for_each_hold(action: Callable[[_Hold], None]) -> Callable[[], None]:
    def act() -> None:
        for hold in list(_holds):
            with contextlib.suppress(OSError):
                action(hold)

    return act


system.at_fork(
    before=_for_each_hold(_Hold.before_fork), after_in_child=_for_each_hold(_Hold.in_child)
)
