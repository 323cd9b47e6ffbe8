"""What an exported file says about the profile, the job and the devices."""

import contextlib
import json
from typing import Any

from tapeline.compat import _torch
from tapeline.compat._config import Request
from tapeline.errors import ArgumentError


def parsed(key: str, text: str) -> Any:
    """Checked now, because torch would write a file that nothing can read."""
    if key in ("traceEvents", "baseTimeNanoseconds"):
        raise ArgumentError(f"The trace itself needs the key {key!r}. Choose another.")
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(
            f"The metadata {key!r} is not JSON text: {error}. Use json.dumps(), or add_metadata()."
        ) from None


def describe(request: Request) -> dict[str, Any]:
    config = request.config
    flags = {"record_shapes": request.wants_shapes, **config.to_dict()}
    del flags["state"], flags["report_input_shapes"]
    facts: dict[str, Any] = {name: 1 for name, is_on in flags.items() if is_on}
    if job := _job():
        facts["distributedInfo"] = job
    torch = _torch.module()
    # Asking would start CUDA in a program that has not, and may yet fork.
    if request.device == "cuda" and torch.cuda.is_initialized():
        facts["deviceProperties"] = [
            _device(number, torch.cuda.get_device_properties(number))
            for number in range(torch.cuda.device_count())
        ]
    return facts


def _job() -> dict[str, Any] | None:
    distributed = _torch.module("torch.distributed")
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    job = {
        "backend": str(distributed.get_backend()),
        "rank": distributed.get_rank(),
        "world_size": distributed.get_world_size(),
    }
    with contextlib.suppress(AttributeError):  # there is no public way to list the groups
        groups = distributed.distributed_c10d._get_all_pg_configs()
        job.update(pg_count=len(groups), pg_config=json.loads(json.dumps(groups, default=int)))
    return job


def _device(number: int, properties: Any) -> dict[str, Any]:
    return {
        "id": number,
        "name": properties.name,
        "totalGlobalMem": properties.total_memory,
        "computeMajor": properties.major,
        "computeMinor": properties.minor,
        "numSms": properties.multi_processor_count,
    }
