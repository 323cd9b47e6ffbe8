// A finding, with links to its evidence.

import { el } from "./dom.js";
import { lineLink, moduleLink, place, sourceLine, stepLink } from "./names.js";
import { link } from "./state.js";
import { duration, size } from "./units.js";
import { prose } from "./widgets.js";

function evidence(data, { code, file, line, model, module }) {
  const memory = link({ view: "memory" }, "Memory");
  const sought = (q, text) => link({ view: "timeline", q }, text);
  const byCode = new Map([
    ["slow_step", data.slowest_step && stepLink(data.slowest_step, "The slowest step")],
    ["hot_module", link({ view: "layers", model, module }, "Layers")],
    ["python_bound", link({ view: "flame", q: place(file, line) }, "Flame graph")],
    ["tiny_ops", link({ view: "tables", sort: "-calls" }, "Operators by calls")],
    ["gc_pause", link({ view: "timeline", kind: "gc" }, "The collections")],
    ["recompile", link({ view: "timeline", kind: "compile" }, "The compilations")],
    ["pageable_copy", sought("memcpy pageable", "The copies")],
    ["memory_peak", memory],
    ["memory_growth", memory],
    ["needless_grad", memory],
    ["library_bound", link({ view: "flame", q: place(file, line) }, "Flame graph")],
    ["straggler", link({ view: "ranks" }, "Ranks")],
  ]);
  const step = link({ view: "timeline" }, data.typical_step ? "A typical step" : "Timeline");
  const ranOperators = data.files.find((one) => one.file === file)?.operators[line];
  return [
    byCode.get(code) ?? step,
    ranOperators && link({ view: "timeline", file, line }, "The line's spans"),
    module && code !== "hot_module" && moduleLink(model, module),
  ];
}

export function findingOf(data, finding) {
  const { code, file, line, cost_ns, cost_bytes, message, rank } = finding;
  const cost = size(cost_bytes) || duration(cost_ns || null);
  const isPerStep = data.summary.per_step && cost && (!cost_bytes || code === "memory_growth");
  const source = sourceLine(data, file, line);
  return el(
    "article.finding",
    el(
      "header",
      el("h3", code),
      lineLink(data, file, line),
      rank != null && el("span.dim", `rank ${rank}`),
      el("span.cost", el("b", cost), isPerStep && " per step"),
    ),
    source && el("code.quote", source),
    el("p", prose(message)),
    el("nav.links", { "aria-label": `Evidence for ${code}` }, evidence(data, finding)),
  );
}
