from tapeline.cli.output import JsonOption, TraceArgument, opened, show


def summary(path: TraceArgument, as_json: JsonOption = False) -> None:
    """One screen: steps, where the time went, peak memory and findings."""
    with opened(path, warn=False) as trace:
        answer = trace.summary()
    show(answer, as_json)
