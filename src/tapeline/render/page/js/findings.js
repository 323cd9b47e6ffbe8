// A finding, with links to its evidence.

import { el } from "./dom.js";
import { lineLink, stepLink } from "./names.js";
import { link } from "./state.js";
import { duration, size } from "./units.js";
import { prose } from "./widgets.js";

function evidence(data, { code, file, line }) {
  const flame = link({ view: "flame" }, "Flame graph");
  const memory = link({ view: "memory" }, "Memory");
  const byCode = new Map([
    ["slow_step", data.slowest_step && stepLink(data.slowest_step, "The slowest step")],
    ["hot_module", link({ view: "layers" }, "Layers")],
    ["python_bound", flame],
    ["tiny_ops", link({ view: "tables", sort: "-calls" }, "Operators by calls")],
    ["gc_pause", link({ view: "timeline", kind: "gc" }, "The collections")],
    ["recompile", link({ view: "timeline", kind: "compile" }, "The compilations")],
    ["memory_peak", memory],
    ["memory_growth", memory],
    ["straggler", link({ view: "ranks" }, "Ranks")],
  ]);
  const step = link({ view: "timeline" }, data.typical_step ? "A typical step" : "Timeline");
  const ranOperators = data.files.find((one) => one.file === file)?.operators[line];
  return [
    byCode.get(code) ?? step,
    ranOperators && link({ view: "timeline", file, line }, "The line's spans"),
  ];
}

export function findingOf(data, finding) {
  const { code, file, line, cost_ns, cost_bytes, message } = finding;
  const cost = cost_ns ? duration(cost_ns) : size(cost_bytes);
  const isPerStep = data.summary.steps && cost && code !== "memory_peak";
  const source = data.files
    .find((one) => one.file === file)
    ?.lines.find((row) => row.line === line);
  return el(
    "article.finding",
    el(
      "header",
      el("h3", code),
      lineLink(data, file, line),
      el("span.cost", el("b", cost), isPerStep && " per step"),
    ),
    source?.source && el("code.quote", source.source.trim()),
    el("p", prose(message)),
    el("nav.links", { "aria-label": `Evidence for ${code}` }, evidence(data, finding)),
  );
}
