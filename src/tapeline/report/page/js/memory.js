// Tensor memory over time by role, and what was alive at the peak.

import { label, rectangle, surface, ticks, valueAxis } from "./canvas.js";
import { leadingColumns } from "./costs.js";
import { heapCurve, highestRow, paintCurve, rolesAt, rolesOf } from "./curves.js";
import { clamp, el } from "./dom.js";
import { moduleLink, processName, quotedLine } from "./names.js";
import { go } from "./state.js";
import { table, text } from "./table.js";
import { count, duration, moment, size } from "./units.js";
import { card, choices, empty, hideTip, legend, note, showTip } from "./widgets.js";

const MARGIN = { left: 64, top: 22, bottom: 22 };
const ROWS = 15;

function chart(data, heap) {
  const curve = heapCurve(data, heap);
  // Imports can take most of a short run, with nothing to show.
  const first =
    curve.times[
      Math.max(
        0,
        curve.values.findIndex((bytes) => bytes * 500 > curve.high),
      )
    ];
  const last = Math.min(curve.end, curve.times.at(-1));
  const pad = Math.max(1, (last - first) / 100);
  const [from, to] = [first - pad, last + pad];
  let [cursor, area] = [null, null];
  const timeAt = (x) => from + ((x - area.x) / area.width) * (to - from);
  const xOf = (ns) => Math.round(area.x + ((ns - from) / (to - from)) * area.width);

  function paint(context, width, height) {
    const { left, top, bottom } = MARGIN;
    area = { x: left, y: top, width: width - left, height: height - top - bottom };
    valueAxis(context, area, curve.high, size, true);
    paintCurve(context, curve, area, from, to);
    const { step, values } = ticks(Math.max(from, 0), timeAt(width - 24), area.width / 90);
    for (const ns of values)
      label(context, "dim", moment(ns, step), xOf(ns), height - 9, Infinity, "center");
    const x = xOf(heap.peak.time_ns);
    const [side, align] = x < width / 2 ? [6, "left"] : [-6, "right"];
    rectangle(context, "text", x, 4, 1, area.y - 4);
    label(context, "text", `peak ${size(heap.peak.bytes)}`, x + side, 9, Infinity, align);
    if (cursor != null) rectangle(context, "text", cursor, area.y, 1, area.height);
  }

  function point(x, where) {
    const row = x == null ? -1 : highestRow(curve, timeAt(x), timeAt(x + 1));
    cursor = row < 0 ? null : x;
    if (row < 0) hideTip();
    else
      showTip(where, `${size(curve.values[row])} at ${duration(timeAt(x))}`, rolesAt(curve, row));
    redraw();
  }

  function open() {
    const t = [-30, 30].map((pixels) => Math.round(timeAt(cursor + pixels))).join(":");
    if (cursor != null) go({ view: "timeline", t, process: heap.process });
  }

  function onkeydown(event) {
    if (event.key === "Enter") open();
    const move = { ArrowLeft: -8, ArrowRight: 8 }[event.key];
    if (!move) return;
    const x = clamp((cursor ?? xOf(heap.peak.time_ns)) + move, xOf(first), xOf(last));
    const { left, top } = node.getBoundingClientRect();
    point(x, { clientX: left + x, clientY: top });
  }

  const { node, redraw } = surface(
    {
      class: "chart tall",
      "aria-label": "Memory by role. Arrow keys move through time, and Enter opens the timeline.",
      onpointermove: (event) => point(event.offsetX, event),
      onpointerdown: (event) => point(event.offsetX, event),
      onpointerleave: () => point(null),
      onblur: () => point(null),
      onclick: open,
      onkeydown,
    },
    paint,
  );
  return node;
}

function holders(title, rows, whole, cell) {
  const rest = rows.slice(ROWS);
  const others = { more: rest.length, bytes: rest.reduce((sum, row) => sum + row.bytes, 0) };
  const name = (row) => (row.more ? el("span.dim", `${count(row.more)} more`) : cell(row));
  const shown = [...rows.slice(0, ROWS), ...(rest.length ? [others] : [])];
  return card(
    `Alive at the peak, by ${title}`,
    "",
    table(shown, [
      text(title, () => title, name),
      ...leadingColumns("size", "bytes", shown, whole, size),
    ]),
  );
}

export function memory(data, state) {
  if (!data.heaps.length) {
    const advice = data.is_imported
      ? "In torch.profiler, set `profile_memory=True`. Or record with `tapeline run train.py`."
      : "Record a program that uses torch to a tape, without `--no-memory`.";
    return empty("The trace has no tensor allocations", advice);
  }
  const heap = data.heaps[Number(state.heap)] ?? data.heaps[0];
  const { peak } = heap;
  const name = (one) => `${processName(data, one.process)} · ${one.peak.device}`;
  const when = peak.step == null ? `at ${duration(peak.time_ns)}` : `in step ${peak.step}`;
  const resident = peak.resident_bytes ? `; ${size(peak.resident_bytes)} resident` : "";
  const atPeak = (role) => size(peak.by_role.find((row) => row.role === role)?.bytes ?? 0);
  const line = (row) => (row.file ? quotedLine(data, row) : el("span.dim", "no line known"));
  const module = (row) =>
    row.model ? moduleLink(row.model, row.module) : el("span.dim", "outside any module");
  return [
    choices(
      "Process and device",
      data.heaps.map((one, index) => [
        [name(one), el("small", size(one.peak.bytes))],
        { view: "memory", heap: index },
        one === heap,
      ]),
    ),
    data.heap_count > data.heaps.length &&
      note(
        `These are the ${data.heaps.length} highest of ${count(data.heap_count)}. tapeline memory --process shows any.`,
      ),
    card(
      `${size(peak.bytes)} of tensors at the peak`,
      `${when} on ${peak.device}${resident}`,
      legend(
        rolesOf(heap)
          .toReversed()
          .map((role) => [role, role, atPeak(role)]),
      ),
      chart(data, heap),
      heap.is_thinned &&
        el("p.dim", "The curve keeps the highs and lows of each stretch. The peak is exact."),
    ),
    el(
      "div.columns",
      holders("line", peak.by_line, peak.bytes, line),
      holders("module", peak.by_module, peak.bytes, module),
    ),
  ];
}
