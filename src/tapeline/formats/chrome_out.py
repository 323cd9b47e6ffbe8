"""Writes Chrome's trace-event JSON, which Perfetto and chrome://tracing open."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import orjson

from tapeline.trace import progress
from tapeline.trace.tables import Tables


def _microseconds(ns: str) -> str:
    return f"({ns}) // 1000, '.', lpad((({ns}) % 1000)::varchar, 3, '0')"


# Real pids can collide across hosts and runs, and only then are processes renumbered.
_TRACKS = """
    pids as (
        select process, if((select count(distinct pid) = count(*) from processes), pid, process + 1) as pid
        from processes
    ), tracks as (
        select thread, concat('"pid":', pid, ',"tid":', coalesce(tid, 0)) as track
        from _threads join pids using (process)
    )"""

_SPANS = f"""
    with {_TRACKS}, heads as (
        select label, concat('{{"name":', to_json(name), ',"cat":', to_json(coalesce(category, kind)), ',') as head,
            concat(',"shapes":' || shapes, ',"dtypes":' || dtypes, ',"args":' || args) as details, flops
        from _labels
    ), places as (
        select site, concat(',"file":' || to_json(file), ',"line":' || line,
            ',"model":' || to_json(model), ',"module":' || to_json(module)) as place
        from _sites
    ), parts as (
        select *, concat(',"args":{{', substr(concat(details, place,
            if(bears_flops, ',"flops":' || flops, ''), ',"step":' || nullif(step, -1),
            if(finished, '', ',"finished":false')), 2), '}}}}') as tail
        from _spans join heads using (label) join tracks using (thread) join places using (site)
    )
    -- Slices on one thread must nest, so those that overlap others go on tracks of their own.
    select if(is_async,
        concat(head, track, ',"ph":"b","id2":{{"local":"', id, '"}},"ts":', {_microseconds("start_ns")}, tail, ',', chr(10),
            head, track, ',"ph":"e","id2":{{"local":"', id, '"}},"ts":', {_microseconds("start_ns + dur_ns")}, '}}'),
        concat(head, track, ',"ph":"X","ts":', {_microseconds("start_ns")}, ',"dur":', {_microseconds("dur_ns")}, tail))
    from parts"""

_OTHERS = f"""
    with {_TRACKS}
    select concat('{{"ph":"M","name":"process_name","pid":', pids.pid, ',"args":{{"name":',
        to_json(concat(name, ' (rank ' || rank || ')')), '}}}}')
    from processes join pids using (process)
    union all
    select concat('{{"ph":"M","name":"thread_name",', track, ',"args":{{"name":', to_json(name), '}}}}')
    from _threads join tracks using (thread) where name is not null and name != 'tapeline'
    union all
    select concat('{{"ph":"i","s":"t","cat":"mark","name":', to_json(name), ',"pid":', pid,
        ',"tid":', coalesce(tid, 0), ',"ts":', {_microseconds("time_ns")}, ',"args":' || args::varchar, '}}')
    from marks join pids using (process)
    union all
    select concat('{{"ph":"C","name":', to_json(name), ',"pid":', pid, ',"tid":', coalesce(tid, 0),
        ',"ts":', {_microseconds("time_ns")}, ',"args":{{"value":', value, '}}}}')
    from counters join pids using (process) where isfinite(value)"""


def write(tables: Tables, file: BinaryIO) -> None:
    epoch_ns = tables.events.processes[0].epoch_ns
    file.write(
        b'{"tapeline":{"format":1},"displayTimeUnit":"ms","baseTimeNanoseconds":%b,"traceEvents":['
        % orjson.dumps(epoch_ns)
    )
    separator = b"\n"
    for batch in _batches(tables):
        file.write(separator + batch.encode())
        separator = b",\n"
    file.write(b"\n]}\n")


def _batches(tables: Tables) -> Iterator[str]:
    written = 0
    for query in (_OTHERS, _SPANS):
        found = tables.relation(query).iter_rows()
        while rows := list(itertools.islice(found, 20_000)):
            written += len(rows)
            progress.announce(f"exporting: {written:,} events so far")
            yield ",\n".join([text for (text,) in rows])
