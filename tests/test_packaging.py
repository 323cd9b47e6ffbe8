"""Each way of installing gives a tapeline that works outside the checkout."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import execute

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
ROOT = Path(__file__).parents[1]
# Not optimised, which halves the time to build.
BUILD = {
    "SKBUILD_CMAKE_BUILD_TYPE": "None",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes count."""
    copy = tmp_path_factory.mktemp("repository")
    listed = execute("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Copy")):
        execute("git", *command, cwd=copy)
    return copy


def install(source, flags=""):
    """Into a new environment, which borrows torch and the other dependencies from this one."""
    execute(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    settings = BUILD | {"CXXFLAGS": flags}
    execute("env/bin/python", "-m", "pip", "install", *options, source, env=settings)


def test_installing_a_wheel_that_was_built_from_the_sdist(repository, script):
    build = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")
    execute(*build, "--outdir", "dist", repository, env=BUILD)
    assert len(list(Path("dist").glob("*.tar.gz"))) == 1
    install(*Path("dist").glob("*.whl"))
    program = script("import tapeline, torch; torch.ones(2).exp(); print(tapeline.__file__)")
    done = execute("env/bin/tapeline", "run", program)
    assert done.stdout.startswith(str(Path("env").absolute()))
    assert "aten::exp" in done.stderr
    assert "program.py:1" in done.stderr
    replaced = ("env", "PYTHONPATH=.", "env/bin/python", "-c", "pass")
    assert "ran for" in execute("env/bin/tapeline", "run", "-o", "replaced", "--", *replaced).stderr
    execute("env/bin/tapeline", "report", *Path().glob("*.tape"), "-o", "run.html")
    assert "DecompressionStream" in Path("run.html").read_text()


def test_installing_from_git_for_a_python_with_unknown_frames(repository, script):
    install(f"git+file://{repository}", "-DTAPELINE_NO_FRAMES")
    done = execute(
        "env/bin/tapeline", "run", "--calls", script("import torch; torch.ones(2).exp()")
    )
    assert "these options are off: stacks, sample, calls" in done.stderr
    assert "aten::exp" in done.stderr
    assert "program.py:1" not in done.stderr
