"""The frame walker, under AddressSanitizer, in an interpreter that frees what it is done with."""

import re

import pytest
from support import TESTS, execute, installed

pytestmark = pytest.mark.slow


def test_walking_frames_touches_no_freed_memory(torch, tmp_path):
    packages = installed(
        tmp_path / "env", CXXFLAGS="-fsanitize=address", SKBUILD_CMAKE_BUILD_TYPE="None"
    )
    (extension,) = packages.glob("tapeline/_native*.so")
    assert b"__asan_report_load8" in extension.read_bytes()
    # With the C++ library too, or the sanitizer cannot find the real `throw`.
    names = ("libasan.so", "libstdc++.so")
    preloaded = [execute("c++", f"-print-file-name={name}").stdout.strip() for name in names]
    settings = {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
        "PYTHONMALLOC": "malloc",
    }
    options = ("-q", "-s", "-p", "no:cacheprovider", "-m", "not alone and not slow")
    tests = [TESTS / "record" / f"test_{name}.py" for name in ("attribution", "shared_layers")]
    done = execute(tmp_path / "env/bin/python", "-m", "pytest", *options, *tests, env=settings)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 5
