// The rankings of `tapeline top`.

import { el } from "./dom.js";
import { lineLink, place, processName, shapeText, spansLink } from "./names.js";
import { phaseParts } from "./overview.js";
import { remember } from "./state.js";
import { number, portion, sortableTable, text } from "./table.js";
import { count, flops, rate, size } from "./units.js";
import { choices, empty, note, searchBox } from "./widgets.js";

const NO_SPANS = "Record a program that runs torch operators or `tapeline.span()`.";
const NO_LINES = "Record without `--no-stacks`; in torch.profiler, set `with_stack=True`.";
const NO_KERNELS =
  "Record a program that uses a GPU; in torch.profiler, include `ProfilerActivity.CUDA`.";

function rankings(data) {
  const name = text(
    "name",
    (row) => row.name,
    (row) => spansLink(row.name),
  );
  const aside = (title, value) => text(title, value, (row) => el("span.dim", value(row)), "aside");
  const [calls, device] = [number("calls", "calls", count), number("device", "device_ns")];
  const [perStep, allocated] = [
    number("per step", "self_per_step_ns"),
    number("allocated", "alloc_bytes", size),
  ];
  const spanTimes = [
    number("total", "total_ns"),
    device,
    calls,
    perStep,
    number("rate", "flops_per_s", rate),
    allocated,
  ];
  const codeTimes = [
    number("forward", "forward_ns"),
    number("backward", "backward_ns"),
    number("python", "python_ns"),
    number("waiting", "wait_ns"),
    number("compiling", "compile_ns"),
    device,
    perStep,
    number("work", "flops", flops),
    allocated,
  ];
  const inputs = (row) => [row.shapes ?? []].flat().map(shapeText).filter(Boolean).join(", ");
  const at = (row) => lineLink(data, row.file, row.line);
  const line = (row) => [at(row), el("code.dim", row.source?.trim())];
  const self = ["self", "self_ns"];
  // A title, advice for when it is empty, its first columns, what it is ranked by, and the rest.
  return {
    op: [
      "Operators",
      NO_SPANS,
      [name, aside("kind", (row) => (row.kind === "op" ? "" : row.kind))],
      self,
      spanTimes,
    ],
    shape: ["By shape", NO_SPANS, [name, aside("inputs", inputs)], self, spanTimes],
    kernel: [
      "Kernels",
      NO_KERNELS,
      [
        name,
        text(
          "operator",
          (row) => row.operator,
          (row) => row.operator && spansLink(row.operator),
          "aside",
        ),
      ],
      ["total", "total_ns"],
      [calls, number("mean", "mean_ns"), number("longest", "max_ns")],
    ],
    line: [
      "Lines",
      NO_LINES,
      [text("line", (row) => `${place(row.file, row.line)} ${row.source ?? ""}`, line)],
      self,
      codeTimes,
    ],
    function: [
      "Functions",
      NO_LINES,
      [
        text("function", (row) => row.function),
        text("costliest line", (row) => row.file, at, "aside"),
      ],
      self,
      [number("total", "total_ns"), ...codeTimes],
    ],
    thread: [
      "Threads",
      NO_SPANS,
      [
        text("thread", (row) => row.thread ?? `thread ${row.tid}`),
        aside("process", (row) => processName(data, row.process)),
      ],
      ["in spans", "busy_ns"],
      [
        number("operators", "operator_ns"),
        number("python", "python_ns"),
        number("waiting", "wait_ns"),
        number("spans", "spans", count),
      ],
    ],
  };
}

export function tables(data, state) {
  const all = new Map(Object.entries(rankings(data)));
  const chosen = all.has(state.table) ? state.table : "op";
  const [title, advice, first, [by, key], rest] = all.get(chosen);
  const { rows, count: rowCount, whole_ns } = data.rankings[chosen];
  const tabs = choices(
    "Table",
    [...all].map(([table, [name]]) => [name, { view: "tables", table }, table === chosen]),
  );
  if (!rows.length) return [tabs, empty(`The table “${title}” has no rows`, advice)];

  const parts = (row) => ("forward_ns" in row ? phaseParts(row) : [["plain", row[key]]]);
  const longest = rows.reduce((most, row) => Math.max(most, row[key]), 0);
  const columns = [
    ...first,
    number(by, key),
    portion((row) => row[key], whole_ns, parts, longest),
    ...rest,
  ];
  const { node, filter } = sortableTable(rows, columns, state.sort ?? `-${by}`, (sort) =>
    remember({ sort }),
  );
  if (state.q) filter(state.q);
  const search = searchBox("Filter rows", state.q, (q) => {
    remember({ q });
    filter(q);
  });
  return [
    el("div.toolbar", tabs, search),
    rowCount > rows.length &&
      note(
        `These are the first ${count(rows.length)} of ${count(rowCount)}. tapeline top --by ${chosen} --json has all.`,
      ),
    el("section.card", node),
  ];
}
