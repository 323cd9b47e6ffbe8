"""Nothing that happens to the cached shim harms the program."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from support import column, execute, record, value

from tapeline.record.engines import shim, shim_cache

OPERATOR = "import torch; torch.ones(2).neg()"
RUNS = "select count(*) from spans where name = 'aten::neg'"


@pytest.fixture
def cached(torch, script, monkeypatch):
    """The shim in a cache of this test's own, whose compiler copies it and counts its runs."""
    Path("real.so").write_bytes(shim.ensure_built(shim.find_torch()).code)
    compiler = script(
        """
        import shutil, sys
        open("builds", "a").write("+")
        shutil.copy("real.so", sys.argv[sys.argv.index("-o") + 1])
        """,
        "compiler.py",
    )
    monkeypatch.setenv("CXX", shlex.join([sys.executable, compiler]))
    monkeypatch.setenv("TAPELINE_CACHE", "cache")
    return build().path


def build():
    return shim.ensure_built(shim.find_torch(), quiet=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:9000],
        lambda data: data[:-1],
        lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
    ],
)
def test_a_damaged_shim_is_built_again_once(cached, damage):
    cached.write_bytes(damage(cached.read_bytes()))
    assert build().code == build().code == Path("real.so").read_bytes()
    assert Path("builds").read_text() == "++"


def test_a_shim_for_another_torch_is_not_taken(cached):
    assert shim_cache.read(cached)
    assert shim_cache.read(cached.rename("cache/shim-other.so")) is None


def test_a_damaged_shim_that_cannot_be_built_again_costs_only_the_operators(cached):
    os.truncate(cached, 9000)
    trace = record("-c", OPERATOR, env={"CXX": "false"})
    assert "no_operators" in column(trace, "select code from health")


@pytest.mark.parametrize("preamble", ["pass", "del os.memfd_create"])
def test_a_shim_can_be_destroyed_while_it_is_loaded(cached, script, preamble):
    program = script(f"""
        import os
        {preamble}
        {OPERATOR}
        for size in (1 << 20, 0):
            with open({str(cached)!r}, "wb") as file:
                file.write(b"\\xcc" * size)
            {OPERATOR}
    """)
    assert value(record(program), RUNS) == 3
    assert {file.suffix for file in Path("cache").iterdir()} == {".so", ".lock"}


def test_the_programs_own_library_in_memory_is_not_taken_for_the_shim(cached, script):
    program = script("""
        import _ctypes, ctypes, os, torch
        code = open(_ctypes.__file__, "rb").read()
        for descriptor in [os.memfd_create("mine") for _ in range(8)]:
            os.write(descriptor, code)
            ctypes.CDLL(f"/proc/self/fd/{descriptor}").PyInit__ctypes
    """)
    if not hasattr(__import__("_ctypes"), "__file__"):
        pytest.skip("this Python has no shared _ctypes")
    record(program)


@pytest.mark.parametrize("suffix", [".lock", ".log", ".so"])
def test_a_link_in_the_cache_is_not_written_through(cached, monkeypatch, suffix):
    cached.unlink()
    cached.with_suffix(suffix).unlink(missing_ok=True)
    Path("mine").write_text("precious")
    cached.with_suffix(suffix).symlink_to(Path("mine").absolute())
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "false")
        with pytest.raises(shim.RecordingError, match="could not compile"):
            build()
    assert build().code == Path("real.so").read_bytes()
    assert Path("mine").read_text() == "precious"


@pytest.mark.parametrize(
    "home", ["del os.environ['HOME']", "os.environ['HOME'] = os.path.abspath('gone')"]
)
def test_with_no_home_the_cache_is_private_and_temporary(home):
    program = f"""if True:
        import os, pwd
        from tapeline.record.engines import shim_cache
        pwd.getpwuid = {{}}.__getitem__
        {home}
        print(shim_cache.path_of("shim.so").parent)
    """
    Path("temporary").mkdir()
    settings = {"HOME": "/", "TAPELINE_CACHE": "", "XDG_CACHE_HOME": "relative"}
    settings["TMPDIR"] = os.path.abspath("temporary")
    folder = Path(execute(sys.executable, "-c", program, env=settings).stdout.strip())
    assert (str(folder.parent), folder.stat().st_mode & 0o777) == (settings["TMPDIR"], 0o700)
    assert os.listdir() == ["temporary"]
