"""Quantities as people read them: three digits, and always a unit."""

import os


def _scaled(value: float, step: int, units: list[str]) -> str:
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= step
    digits = 0 if abs(value) >= 99.95 or unit == units[0] else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{digits}f} {unit}"


def duration(ns: float | None) -> str:
    return "" if ns is None else _scaled(ns, 1000, ["ns", "µs", "ms", "s"])


def size(count: float | None) -> str:
    return "" if count is None else _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def flops(count: float | None, per: str = "") -> str:
    units = [f"{prefix}FLOP{per}" for prefix in ("", "k", "M", "G", "T", "P")]
    return "" if count is None else _scaled(count, 1000, units)


def quantity(count: float | None) -> str:
    if count is None:
        return ""
    return f"{count:,.0f}" if count >= 99.5 or count == round(count) else f"{count:.3g}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def unit_noun(kind: str) -> str:
    """What one of a kind of units is called."""
    return "step" if kind in ("train", "call") else kind


def place(file: str | None, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}" if file else ""
