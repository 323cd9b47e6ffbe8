import contextlib
import os
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings
from mounts import CannotMountError

import tapeline

pytest.register_assert_rewrite("stream_support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    yield
    if tapeline.is_recording():
        tapeline.stop()


@pytest.fixture(scope="session")
def shared():
    """The folder of outside traces, workloads and tools that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def torch():
    """With the shim built, and one thread, so that a busy machine disturbs planted times less."""
    import torch

    torch.set_num_threads(1)
    with tapeline.profile():
        pass
    return torch


@pytest.fixture
def script():
    """Writes a program into the scratch folder, and returns its name."""

    def write(text, name="program.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    return write


@pytest.fixture
def mount():
    """Enters one of `mounts` for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def enter(filesystem):
            try:
                return stack.enter_context(filesystem)
            except CannotMountError as error:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot mount: {error}")

        yield enter
