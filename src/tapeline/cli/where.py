from tapeline.cli.output import JsonOption, TraceArgument, opened, show


def where(path: TraceArgument, as_json: JsonOption = False) -> None:
    """What each thread is inside now, or was when it died."""
    with opened(path, warn=False) as trace:
        answer = trace.where()
    show(answer, as_json)
