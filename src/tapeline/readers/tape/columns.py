"""Records as columns, where that takes no more than a clock and the file's definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapeline.events import NONE, Column, CoreReadings, Samples
from tapeline.readers.tape.notes import Definitions
from tapeline.schema.layout import SampleReason

ToNs = Callable[[Column], Column]
_UNKNOWN = 2**32 - 1  # in a record of the use of cores


def samples_from(records: Column, thread: Column, definitions: Definitions, ns: ToNs) -> Samples:
    return Samples.of(
        thread=thread,
        time_ns=ns(records["tick"]),
        weight_ns=records["weight_ns"].clip(0, 1 << 48),
        cpu_ns=records["cpu_us"].astype(np.int64) * 1000,
        running=records["running"] != 0,
        stack=definitions.frames(records["stack"]),
        **(_reasons(records, definitions) if "reason" in (records.dtype.names or ()) else {}),
    )


def _reasons(records: Column, definitions: Definitions) -> dict[str, Any]:
    knows_queued = records["knows_queued"] != 0
    queued_ns = records["queued_us"].astype(np.int64) * 1000 * knows_queued
    return {
        "reason": records["reason"] * (records["reason"] <= max(SampleReason)),
        "library": definitions.labels(records["library"]),
        "queued_ns": np.minimum(queued_ns, records["weight_ns"].clip(0)),
        "knows_queued": knows_queued,
    }


def core_readings_from(records: Column, process: int, ns: ToNs) -> CoreReadings:
    def known(values: Column, scale: int = 1000) -> Column:
        return np.where(values == _UNKNOWN, NONE, values.astype(np.int64) * scale)

    found = CoreReadings.of(
        len(records),
        process=process,
        end_ns=ns(records["tick"]),
        dur_ns=known(records["interval_us"]),
        cores=records["cores"].clip(max=2**20),
        own_ns=known(records["own_us"]),
        busy_ns=known(records["busy_us"]),
        stolen_ns=known(records["stolen_us"]),
        throttled_ns=known(records["throttled_us"]),
        quota_millicores=known(records["quota_millicores"], 1),
    )
    return found.take((found.dur_ns > 0) & (found.own_ns != NONE))
