from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    TraceArgument,
    opened,
    show,
)


def summary(
    path: TraceArgument,
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """One screen: steps, where the time went, peak memory and findings."""
    with opened(path, ray, warn=False) as trace:
        answer = trace.summary(steps=steps, process=process)
    show(answer, as_json)
