// The module tree.

import { isOnDevice, leadingColumns, passColumns } from "./costs.js";
import { el, fill } from "./dom.js";
import { link } from "./state.js";
import { number, tableOf, tableRow, text, usedColumns } from "./table.js";
import { flops, rate, size } from "./units.js";
import { button, card, empty, legend } from "./widgets.js";

const FIRST_ROWS = 60;

/** The deepest level down to which the tree still fits on about two screens. */
function firstDepth(rows) {
  const fits = (depth) => rows.filter((row) => row.depth <= depth).length <= FIRST_ROWS;
  let depth = 1;
  while (fits(depth + 1) && rows.some((row) => row.depth > depth)) depth++;
  return depth;
}

export function layers(data, state) {
  if (!data.modules.length) {
    const advice = data.is_imported
      ? "In torch.profiler, set `with_stack=True`. Or record with `tapeline run train.py`."
      : "No operator ran inside an nn.Module, or the run had `--no-stacks`. Record without it.";
    return empty("The trace has no layers", advice);
  }
  const depth = firstDepth(data.modules);
  const path = [];
  const rows = data.modules.map((module, index) => {
    const hasChildren = data.modules[index + 1]?.depth > module.depth;
    const row = {
      ...module,
      hasChildren,
      isOpen: module.depth < depth,
      parent: path[module.depth - 1],
    };
    row.peak_bytes = data.module_peak_bytes[index];
    path[module.depth] = row;
    return row;
  });
  const chosen = rows.find(
    (row) => row.model === state.model && row.module === (state.module ?? ""),
  );
  for (let row = chosen; row; row = row.parent) row.isOpen = true;

  function toggle(row) {
    row.isOpen = !row.isOpen;
    draw();
    row.node.querySelector("button").focus();
  }

  function name(row) {
    const title = row.depth ? row.module : row.model;
    const twist = row.hasChildren
      ? button("", `Children of ${title}`, () => toggle(row))
      : el("span");
    twist.className = "twist";
    if (row.hasChildren) twist.setAttribute("aria-expanded", row.isOpen);
    twist.style.marginLeft = `${row.depth * 14}px`;
    const spans = link({ view: "timeline", model: row.model, module: row.module }, title);
    return [twist, spans, row.depth && el("span.dim", row.class_name)];
  }

  const onDevice = isOnDevice(rows);
  const key = onDevice ? "device_ns" : "total_ns";
  const whole = rows.reduce((sum, row) => sum + (row.depth ? 0 : row[key]), 0);
  const columns = usedColumns(rows, [
    text("module", (row) => row.model, name),
    ...leadingColumns(onDevice ? "device" : "total", key, rows, whole),
    ...passColumns(onDevice),
    onDevice ? number("host", "total_ns") : number("python", "python_ns"),
    number("per step", onDevice ? "device_per_step_ns" : "total_per_step_ns"),
    number("work", "flops", flops),
    number("rate", "flops_per_s", rate),
    number("allocated", "alloc_bytes", size),
    number("at the peak", "peak_bytes", size),
  ]);
  const body = el("tbody");

  function draw() {
    for (const row of rows) {
      row.isShown = !row.parent || (row.parent.isShown && row.parent.isOpen);
      row.node = row.isShown && tableRow(row, columns);
    }
    if (chosen?.node) chosen.node.className = "chosen";
    fill(
      body,
      rows.map((row) => row.node),
    );
  }

  function openAll(isOpen) {
    for (const row of rows) row.isOpen = isOpen || !row.depth;
    draw();
  }

  draw();
  return card(
    "Layers",
    "over the whole run, children included; a name leads to its spans",
    el(
      "div.toolbar",
      legend(
        [
          ["forward", "forward"],
          ["backward", "backward"],
          !onDevice && ["other", "Python between operators"],
        ].filter(Boolean),
      ),
      button("Expand all", null, () => openAll(true)),
      button("Collapse all", null, () => openAll(false)),
    ),
    tableOf(columns, body),
  );
}
