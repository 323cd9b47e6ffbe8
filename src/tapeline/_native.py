"""Python loads this file only where the extension of the same name is not built for it."""

import os

if any(
    name.startswith("_native.") and name.endswith(".so")
    for name in os.listdir(os.path.dirname(__file__))
):
    raise ImportError("this tapeline was built for another version of Python")

from tapeline.record.portable.annotations import *  # noqa: F403
from tapeline.record.portable.control import *  # noqa: F403
