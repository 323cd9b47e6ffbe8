from pathlib import Path

from tapeline.cli.output import JsonOption, TraceArgument, show, showing_progress


def where(path: TraceArgument, as_json: JsonOption = False) -> None:
    """What each thread is inside now, or was when it died."""
    from tapeline.api.reading import Trace
    from tapeline.readers.opening import open_trace

    with showing_progress():
        answer = Trace(open_trace(Path(path), only_latest=True), path).where()
    show(answer, as_json)
