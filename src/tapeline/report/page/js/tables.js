// The rankings of `tapeline top`.

import { leadingColumns, passColumns } from "./costs.js";
import { el } from "./dom.js";
import {
  lineLink,
  place,
  processName,
  quotedLine,
  shapeText,
  spansLink,
  threadName,
} from "./names.js";
import { remember } from "./state.js";
import { number, sortableTable, text } from "./table.js";
import { count, flops, rate, size } from "./units.js";
import { choices, empty, note, prose, searchBox } from "./widgets.js";

const NO_SPANS = "Record a program that runs torch operators or `tapeline.span()`.";
const NO_LINES =
  "Record a run that is long enough to be sampled, without `--no-stacks`. In torch.profiler, set `with_stack=True`.";
const NO_KERNELS =
  "Record a program that uses a GPU; in torch.profiler, include `ProfilerActivity.CUDA`.";
// Each table's title, and what to do when it has no rows.
const TABLES = new Map([
  ["op", ["Operators", NO_SPANS]],
  ["shape", ["By shape", NO_SPANS]],
  ["kernel", ["Kernels", NO_KERNELS]],
  ["line", ["Lines", NO_LINES]],
  ["function", ["Functions", NO_LINES]],
  ["thread", ["Threads", NO_SPANS]],
]);
const RANKED_BY = { self_ns: "self", total_ns: "total", busy_ns: "in spans", device_ns: "device" };

function columnsOf(data, table, { rows, key, whole_ns }) {
  const onDevice = key === "device_ns";
  const leading = leadingColumns(RANKED_BY[key], key, rows, whole_ns);
  const name = text(
    "name",
    (row) => row.name,
    (row) => spansLink(row.name),
  );
  const aside = (title, value, cell = value) =>
    text(title, value, (row) => el("span.dim", value(row) && cell(row)), "aside");
  const inputs = (row) => [row.shapes ?? []].flat().map(shapeText).filter(Boolean).join(", ");
  const calls = number("calls", "calls", count);
  const total = number("total", onDevice ? "device_total_ns" : "total_ns");
  const host = onDevice && number("host", "self_ns");
  const perStep = number("per step", onDevice ? "device_per_step_ns" : "self_per_step_ns");
  const allocated = number("allocated", "alloc_bytes", size);
  const ofSpans = [total, host, calls, perStep, number("rate", "flops_per_s", rate), allocated];
  const ofCode = [
    ...passColumns(onDevice),
    host || number("python", "python_ns"),
    !onDevice && number("waiting", "wait_ns"),
    number("compiling", "compile_ns"),
    perStep,
    number("work", "flops", flops),
    allocated,
  ];
  return {
    op: [name, aside("kind", (row) => (row.kind === "op" ? "" : row.kind)), ...leading, ...ofSpans],
    shape: [name, aside("inputs", inputs), ...leading, ...ofSpans],
    kernel: [
      name,
      aside(
        "operator",
        (row) => row.operator,
        (row) => spansLink(row.operator),
      ),
      ...leading,
      calls,
      number("mean", "mean_ns"),
      number("longest", "max_ns"),
    ],
    line: [
      text(
        "line",
        (row) => `${place(row.file, row.line)} ${row.source ?? ""}`,
        (row) => quotedLine(data, row),
      ),
      ...leading,
      ...ofCode,
    ],
    function: [
      text("function", (row) => row.function),
      aside(
        "costliest line",
        (row) => place(row.file, row.line),
        (row) => lineLink(data, row.file, row.line),
      ),
      ...leading,
      total,
      ...ofCode,
    ],
    thread: [
      text("thread", (row) => threadName([row.process, row.tid, row.thread, row.device, row.tid])),
      aside("process", (row) => processName(data, row.process)),
      ...leadingColumns(RANKED_BY[key], key, rows),
      onDevice && number("in spans", (row) => (row.device ? null : row.busy_ns)),
      number("operators", "operator_ns"),
      number("python", "python_ns"),
      number("waiting", "wait_ns"),
      number("spans", "spans", count),
    ],
  }[table];
}

export function tables(data, state) {
  const chosen = TABLES.has(state.table) ? state.table : "op";
  const ranking = data.rankings[chosen];
  const option = ([table, [title]]) => [title, { view: "tables", table }, table === chosen];
  const tabs = choices("Table", [...TABLES].map(option));
  if (!ranking.count) return [tabs, empty("This table has no rows", TABLES.get(chosen)[1])];

  const { node, filter } = sortableTable(
    ranking.rows,
    columnsOf(data, chosen, ranking),
    state.sort ?? `-${RANKED_BY[ranking.key]}`,
    (sort) => remember({ sort }),
  );
  if (state.q) filter(state.q);
  const search = searchBox("Filter rows", state.q, (q) => {
    remember({ q });
    filter(q);
  });
  const cut = `These are the first ${count(ranking.rows.length)} of ${count(ranking.count)} rows.`;
  return [
    el("div.toolbar", tabs, search),
    ranking.count > ranking.rows.length &&
      note(prose(`${cut} \`tapeline top --by ${chosen} --json\` has all.`)),
    el("section.card", node),
  ];
}
