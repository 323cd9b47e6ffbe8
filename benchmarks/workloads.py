"""The programs that the benchmarks time, and the floor that they compare with."""

import contextlib
import ctypes
import functools
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

EVERYTHING_OFF = dict.fromkeys(["shapes", "stacks", "memory", "sample", "source"], False)


def tiny_operators(count: int) -> Callable[[], None]:
    x = torch.ones(4)

    def run() -> None:
        for _ in range(count):
            torch.add(x, x)

    return run


def small_transformer(steps: int, width: int = 16) -> Callable[[], None]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(2, width // 4, width)

    def run() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    return run


@functools.cache
def floor() -> ctypes.PyDLL:
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        flags = f"-std=c++20 -O2 -DNDEBUG -fPIC -shared -I{root}/include -L{root}/lib".split()
        flags.append(f"-I{sysconfig.get_path('include')}")
        source = str(Path(__file__).with_name("floor.cpp"))
        subprocess.run(["c++", *flags, source, "-ltorch_cpu", "-o", library], check=True)
        return ctypes.PyDLL(library)


@contextlib.contextmanager
def empty_callback(with_inputs: bool) -> Iterator[None]:
    floor().add_empty_callback(with_inputs)
    yield
    floor().remove_empty_callback()
