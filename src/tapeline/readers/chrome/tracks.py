"""Which process, thread or device stream each pid and tid of a file stands for."""

import re
from collections import Counter, defaultdict
from typing import Annotated, Any

import msgspec

from tapeline.events import NONE, Events, Process, StatedSteps, Thread
from tapeline.events.kinds import DEVICE_WORK, Kind
from tapeline.readers.chrome.event import Id, text_of, whole
from tapeline.readers.chrome.labels import args_of
from tapeline.readers.chrome.records import Records, Template
from tapeline.readers.chrome.vocabulary import (
    DEVICE_NOTES,
    LEGACY_DEVICE,
    LEGACY_HOST,
    TENSORFLOW_ROW,
    TENSORFLOW_STREAM,
    TORCH_KINDS,
)
from tapeline.schema.health import HealthCode

_Time = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_StepNumber = Annotated[int, msgspec.Meta(ge=NONE, lt=2**31)]
_Steps = tuple[str, int, Annotated[list[_Time], msgspec.Meta(min_length=2)]]
_NUMBER = re.compile(r"(?:stream )?(-?\d{1,18})")


def number_of(value: Id) -> int | None:
    """Some files spell one thread as 5555 and as "5555", and a stream as "stream 7"."""
    if isinstance(value, str):
        return int(found[1]) if (found := _NUMBER.fullmatch(value)) else None
    return whole(value)


def id_key(value: Id) -> Id:
    return value if (number := number_of(value)) is None else number


class Tracks:
    """torch and TensorFlow give devices pids of their own. Here they are threads of the program."""

    def __init__(self, events: Events, records: Records, source: str) -> None:
        self._events, self._records, self.source = events, records, source
        self._processes: dict[Id, Process] = {}
        self._threads: dict[tuple[Id, Id, bool, str | None], int] = {}
        self._about_pid: defaultdict[Id, dict[str, Any]] = defaultdict(dict)
        self._about_tid: defaultdict[tuple[Id, Id], dict[str, Any]] = defaultdict(dict)
        self._device_types: dict[tuple[Id, Id], str] = {}
        self._owners: dict[Id, Id] = {}
        hosts: Counter[Id] = Counter()
        used: dict[Id, None] = {}
        counts = records.uses(records.rows).tolist()
        for template, count in zip(records.templates, counts, strict=True):
            pid, tid = id_key(template.pid), id_key(template.tid)
            if template.ph == "M":
                self._note(template, pid, tid)
            elif count:
                used[pid] = None
                kind = TORCH_KINDS.get(template.cat)
                if kind in (Kind.OPERATOR, Kind.USER, Kind.RUNTIME) or pid == LEGACY_HOST:
                    hosts[pid] += count
                elif kind in DEVICE_WORK or template.cat in DEVICE_NOTES or pid == LEGACY_DEVICE:
                    is_mtia = template.cat == "mtia_ccp_events"
                    self._device_types[pid, tid] = "mtia" if is_mtia else self._gpu_type()
        for pid in {pid for pid, _ in self._device_types if len(hosts) > 1}:
            del hosts[pid]
        self._is_tensorflow = any(TENSORFLOW_ROW.fullmatch(self._name(pid) or "") for pid in used)
        is_torch = bool(hosts or self._device_types) or "schemaVersion" in records.header
        if records.is_own:
            pids = [*self._about_pid, *used]
        elif self._is_tensorflow:
            pids = [None]
        elif is_torch:
            labelled = [pid for pid, about in self._about_pid.items() if _is_cpu(about)]
            pids = [pid for pid, _ in hosts.most_common()] or labelled[:1] or [None]
        else:
            # An event for the whole trace need not name a process.
            pids = [pid for pid in used if pid is not None]
        for pid in dict.fromkeys(pids or [None]):
            self._add_process(pid)
        self.processes = list(self._processes.values())

    def _gpu_type(self) -> str:
        return "xpu" if any(key.startswith("xpu") for key in self._records.header) else "cuda"

    def _note(self, template: Template, pid: Id, tid: Id) -> None:
        if template.name in ("process_name", "process_labels"):
            self._about_pid[pid].update(args_of(template, self._records.losses))
        elif template.name == "thread_name":
            self._about_tid[pid, tid].update(args_of(template, self._records.losses))

    def _name(self, pid: Id) -> str | None:
        return text_of(self._about_pid.get(pid, {}).get("name"))

    def _add_process(self, pid: Id) -> None:
        header, about = self._records.header, self._about_pid.get(pid, {})
        job = header.get("distributedInfo")
        rank = about.get("rank", job.get("rank") if isinstance(job, dict) else None)
        is_named_by_pid = isinstance(pid, str) and pid != LEGACY_HOST
        process = self._processes[pid] = Process(
            len(self._events.processes),
            pid=whole(about.get("pid", pid)),
            rank=whole(rank, 2**31),
            world_size=whole(job.get("world_size"), 2**31) if isinstance(job, dict) else None,
            host=text_of(about.get("host", header.get("host_name"))),
            name=self._name(pid) or (text_of(pid) if is_named_by_pid else None) or None,
            source=self.source,
            is_worker=about.get("worker") is True,
            complete=not self._records.losses[HealthCode.CUT_SHORT],
        )
        self._events.processes.append(process)

    def add_stated_steps(self, shift_ns: int) -> None:
        """tapeline's export states its steps, since it lacks some of what they were found by."""
        for pid, process in self._processes.items() if self._records.is_own else ():
            about = self._about_pid.get(pid, {})
            if about.get("steps") is None:
                continue
            try:
                found_by, tid, edges = msgspec.convert(about["steps"], _Steps)
                numbers = msgspec.convert(about.get("step_numbers", []), list[_StepNumber])
            except msgspec.ValidationError:
                self._records.losses.add(HealthCode.DAMAGED)
                continue
            thread = self.thread_of(Template("X", None, None, pid, tid, None, b"{}"))
            process.stated_steps = StatedSteps(
                found_by,
                thread,
                [min(max(e + shift_ns, 0), 2**62) for e in edges],
                numbers if len(numbers) == len(edges) - 1 else list(range(len(edges) - 1)),
            )

    def give_device(self, device: Template, launcher: Template) -> None:
        """In a file merged from several programs, a device is that of whoever launches on it."""
        self._owners.setdefault(id_key(device.pid), id_key(launcher.pid))

    def tensorflow_kind(self, template: Template) -> Kind | None:
        if self._is_tensorflow and (row := TENSORFLOW_STREAM.search(self._title(template.pid))):
            if row[2] in ("all", None):  # stream:all and memcpy repeat the single streams
                return Kind.OTHER
            return Kind.MEMCPY if (template.name or "").startswith("MEMCPY") else Kind.KERNEL
        return None

    def _title(self, pid: Id) -> str:
        return self._name(id_key(pid)) or ""

    def thread_of(self, template: Template, args: dict[str, Any] | None = None) -> int:
        """`args` are those of one of tapeline's own spans, which may name the track's device."""
        is_async = template.ph in ("b", "S") and not self._records.is_own
        # Python calls can have pid 0 and tid 0, as can the first GPU's rows.
        on_host = "python" if template.cat == "python_function" else None
        key = (id_key(template.pid), id_key(template.tid), is_async, on_host)
        if self._records.is_own:
            key = (*key[:3], None)
        if key not in self._threads:
            thread = self._thread(*key[:2], args or {}, may_be_device=not on_host)
            if is_async:
                # These do not nest with the thread's own spans, and so must not hide their time.
                thread = thread._replace(name=f"{thread.name or ''} (async)".lstrip())
            self._threads[key] = self._events.threads.add(thread)
        return self._threads[key]

    def process_of(self, pid: Id) -> Process:
        home = pid if (pid := id_key(pid)) in self._processes else self._owners.get(pid)
        return self._processes.get(home, self.processes[0])

    def _thread(self, pid: Id, tid: Id, args: dict[str, Any], may_be_device: bool) -> Thread:
        process = self.process_of(pid).process
        about = self._about_tid.get((pid, tid), {})
        number = whole(about.get("tid", tid))
        name = (text_of(about.get("name")) or "").strip() or None
        if name is None and number_of(tid) is None and tid not in (None, ""):
            name = str(tid)
        if self._records.is_own:
            device, stream = text_of(args.get("device")), whole(args.get("stream"))
            return Thread(process, number, name, device, stream)
        if self._is_tensorflow:
            row = TENSORFLOW_STREAM.search(self._title(pid))
            device, stream = (f"gpu:{row[1]}", number_of(row[2])) if row else (None, None)
            return Thread(process, number, self._name(pid) or f"pid {pid}", device, stream)
        if pid == LEGACY_DEVICE:
            return Thread(process, number, LEGACY_DEVICE, f"cuda:{tid}")
        if may_be_device and (device := self._device_types.get((pid, tid))):
            stream = number if number is not None and number >= 0 else None
            return Thread(process, number, name, f"{device}:{pid}", stream)
        if pid not in self._processes and isinstance(pid, int) and not name:
            name = f"pid {pid}"
        return Thread(process, number, name)


def _is_cpu(about: dict[str, Any]) -> bool:
    return about.get("labels") == "CPU"
