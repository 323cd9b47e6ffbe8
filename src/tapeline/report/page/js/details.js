// What the timeline says about the thing under the pointer, and about the selected span.

import { highestRow, rolesAt } from "./curves.js";
import { el } from "./dom.js";
import {
  lineLink,
  moduleLink,
  moduleName,
  place,
  processName,
  shapeText,
  sourceLine,
  threadName,
} from "./names.js";
import { link } from "./state.js";
import { showStepTip } from "./steps.js";
import { duration, flops, moment, plural } from "./units.js";
import { facts, hideTip, showTip, swatch } from "./widgets.js";

const LISTED_LINKS = 12;
const LINK_NAMES = {
  launch: ["launched by", "launches"],
  backward: ["forward", "backward"],
  batch: ["batch from", "batch for"],
  other: ["from", "to"],
};
const KEYS = [
  ["W S", "zoom"],
  ["A D", "pan"],
  ["F", "fit the span"],
  ["← → ↑ ↓", "select"],
  ["[ ]", "follow a flow"],
  ["/", "search"],
  ["Enter", "next match"],
  ["E", "expand rows"],
  ["Esc", "clear"],
];

export function stepAt(row, ns) {
  return row?.steps?.find((step) => step.start_ns <= ns && ns < step.end_ns);
}

export function showHover(scene, event) {
  const { boxes } = scene;
  const { row, box } = scene.at(event.offsetX, event.offsetY);
  const [ns, pixel] = [scene.timeAt(event.offsetX), 1 / scene.scale];
  hideTip();
  if (!row || row.kind === "process") return;
  if (event.offsetX < scene.gutter) return showTip(event, row.title);
  const mark = row.marks?.find(({ time_ns }) => Math.abs(time_ns - ns) < 4 * pixel);
  const point = row.curve ? highestRow(row.curve, ns, ns + pixel) : -1;
  if (box != null) {
    const { name, model, module, file, line } = boxes.lookOf(box);
    const where = [
      ["module", model && moduleName(model, module)],
      ["line", place(file, line)],
    ];
    const merged = boxes.merged[box];
    const known = [["time", duration(boxes.dur_ns[box])], ...(merged ? [] : where)];
    showTip(event, merged ? plural(merged, "short span") : name, facts(known));
  } else if (stepAt(row, ns)) {
    showStepTip(event, stepAt(row, ns));
  } else if (mark) {
    showTip(
      event,
      mark.name,
      facts([
        ["at", moment(mark.time_ns, pixel)],
        ["arguments", mark.args],
      ]),
    );
  } else if (point >= 0) {
    const title = `${row.title}: ${row.format(row.curve.values[point])}`;
    showTip(event, title, row.curve.layers && rolesAt(row.curve, point));
  }
}

export function keyHelp() {
  const key = ([keys, action]) =>
    el(
      "li",
      keys.split(" ").map((one) => el("kbd", one)),
      action,
    );
  return el(
    "div.help",
    el(
      "p",
      "Select a span to see its shapes, module, line and stack. Drag to pan; pinch, or Ctrl and the wheel, to zoom.",
    ),
    el("ul.legend", KEYS.map(key)),
  );
}

function inputsOf({ shapes, dtypes }) {
  const types = [JSON.parse(dtypes) ?? []].flat();
  const input = (shape, index) => {
    const text = shapeText(shape);
    return text && el("span.shape", text, el("small", `${types[index] ?? ""}`));
  };
  const found = [JSON.parse(shapes) ?? []].flat().map(input).filter(Boolean);
  return found.length && found;
}

function argumentsOf({ args }) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return Object.entries(JSON.parse(args) ?? {}).map(([name, value]) => [name, text(value)]);
}

/** Runs of frames that are not the user's are folded. */
function stackOf(data, frames) {
  const item = ({ name, file, line }) =>
    el("li", name, " ", el("span.dim", lineLink(data, file, line)));
  const runs = [];
  for (const frame of frames) {
    if (frame.isOwn || runs.at(-1)?.[0].isOwn !== false) runs.push([]);
    runs.at(-1).push(frame);
  }
  const folded = (run) =>
    el(
      "li",
      el("details", el("summary", plural(run.length, "library frame")), el("ol", run.map(item))),
    );
  return el(
    "ol.stack",
    runs.map((run) => (run[0].isOwn ? item(run[0]) : folded(run))),
  );
}

function flowsOf({ boxes, links }, select) {
  const item = ({ kind, isOutgoing, other }) => [
    LINK_NAMES[kind][Number(isOutgoing)],
    el("button.plain", { onclick: () => select(other) }, boxes.lookOf(other).title),
  ];
  return [
    ...links.slice(0, LISTED_LINKS).map(item),
    ["", links.length > LISTED_LINKS && "and more"],
  ];
}

export function spanDetails(data, scene, select) {
  const { boxes, selected: box } = scene;
  const look = boxes.lookOf(box);
  const thread = data.threads[boxes.thread[box]];
  const step = boxes.step[box] >= 0 && `step ${boxes.step[box]}`;
  const when = [moment(boxes.start_ns[box], 1000), step].filter(Boolean).join(", ");
  if (boxes.merged[box]) {
    const limit = duration(data.timeline.tracks.merged_below_ns);
    return el(
      "div",
      el("h2", plural(boxes.merged[box], "short span")),
      facts([
        ["together", duration(boxes.dur_ns[box])],
        ["each", `under ${limit}`],
        ["start", when],
        ["the first", look.name],
      ]),
    );
  }
  const [ns, frames] = [boxes.dur_ns[box], boxes.framesOf(look.stack || look.site)];
  const text = sourceLine(data, look.file, look.line);
  return [
    el(
      "h2",
      swatch(look.color),
      el("span", { title: look.name }, look.name),
      el(
        "small",
        [look.kind, look.phase, !look.finished && "unfinished"].filter(Boolean).join(" · "),
      ),
    ),
    facts([
      [
        "time",
        [
          el("b", duration(ns)),
          boxes.inner_ns[box] && `, of which ${duration(ns - boxes.inner_ns[box])} its own`,
        ],
      ],
      ["start", when],
      ["inputs", inputsOf(look)],
      ["work", flops(look.flops)],

      ["thread", `${threadName(thread)} of ${processName(data, thread[0])}`],
    ]),
    facts([
      ["module", look.model && moduleLink(look.model, look.module)],
      ["line", look.file && [lineLink(data, look.file, look.line), text && el("code.quote", text)]],
      ...flowsOf(scene, select),
      [
        "totals",
        link(
          {
            view: "tables",
            table: thread[3] ? "kernel" : look.shapes ? "shape" : "op",
            q: look.name,
          },
          "All of this name",
        ),
      ],
    ]),
    facts([
      ["stack", frames.length ? stackOf(data, frames) : el("span.dim", "not recorded")],
      ...argumentsOf(look),
    ]),
  ];
}
