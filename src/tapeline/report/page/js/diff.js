// What changed since an earlier run, and whether it is noise.

import { el, percent } from "./dom.js";
import { moduleLink, moduleName, quotedLine, spansLink } from "./names.js";
import { link, remember } from "./state.js";
import { number, sortableTable, table, text } from "./table.js";
import { count, duration, plural, signed, size } from "./units.js";
import { card, choices, note, prose, tile } from "./widgets.js";

const FIRST_ROWS = 6;
// Each measure's title, the ending of its keys, and its format.
const MEASURES = new Map([
  ["time", ["Step time", "ns", duration]],
  ["device", ["Device time", "ns", duration]],
  ["memory", ["Peak memory", "bytes", size]],
]);
const STYLES = { slower: "worse", larger: "worse", faster: "better", smaller: "better" };

function nameOf(data, group, row) {
  const module =
    group === "modules" &&
    data.modules.find((one) =>
      [moduleName(one.model, one.module), `${one.model}.${one.module}`].includes(row.name),
    );
  if (module) return moduleLink(module.model, module.module);
  if (group === "operators") return spansLink(row.name);
  if (group !== "lines") return row.name;
  if (!row.file) return [el("span", row.name), el("span.dim", "gone")];
  const [where, source] = quotedLine(data, row);
  const history =
    row.before_line == null ? "new" : row.before_line !== row.line && `was ${row.before_line}`;
  return [where, history && el("span.dim", history), source];
}

/** The change as a dot and its interval as a line, either side of no change. */
function intervalPlot(change, low, high, reach) {
  const at = (value) => percent(value + reach, 2 * reach);
  return el(
    "span.interval",
    low != null && el("i", { style: { left: at(low), width: percent(high - low, 2 * reach) } }),
    el("b", { style: { left: at(change) } }),
  );
}

function columnsOf(data, group, rows, [, unit, format]) {
  const keys = ["change", "low", "high"].map((key) => `${key}_${unit}`);
  const reach = rows.reduce(
    (most, row) => Math.max(most, ...keys.map((key) => Math.abs(row[key]))),
    1,
  );
  const styled = (row, ...children) => el(`span.${STYLES[row.verdict] ?? "dim"}`, children);
  const [change, low, high] = keys;
  const range = (row) =>
    row[low] == null ? "" : [row[low], row[high]].map(signed(format)).join(" to ");
  return [
    text(
      "name",
      (row) => row.name,
      (row) => nameOf(data, group, row),
    ),
    number("before", `before_${unit}`, format),
    number("after", `after_${unit}`, format),
    {
      title: "change",
      value: (row) => row[change],
      cell: (row) => styled(row, signed(format)(row[change])),
    },
    {
      title: "",
      value: (row) => row[change],
      cell: (row) => styled(row, intervalPlot(row[change], row[low], row[high], reach)),
    },
    { title: "interval", value: (row) => row[low], cell: (row) => el("span.dim", range(row)) },
    text(
      "verdict",
      (row) => row.verdict,
      (row) => styled(row, row.verdict),
      "aside",
    ),
  ];
}

function tiles({ before, after }, total, [title, unit, format]) {
  const run = ({ path, steps }) => `${path}, ${steps ? plural(steps, "step") : "the whole run"}`;
  const [low, high] = [total[`low_${unit}`], total[`high_${unit}`]].map(signed(format));
  const verdict =
    { noise: "within noise", unknown: "too few steps to judge" }[total.verdict] ?? total.verdict;
  const change = el(
    `span.${STYLES[total.verdict] ?? "dim"}`,
    signed(format)(total[`change_${unit}`]),
  );
  return el(
    "div.tiles",
    tile(`${title} before`, format(total[`before_${unit}`]), run(before)),
    tile(`${title} after`, format(total[`after_${unit}`]), run(after)),
    tile("Change", change, low && low !== high ? `${verdict}: ${low} to ${high}` : verdict),
  );
}

export function diff(data, state) {
  const { diff: found, headline, remarks } = data.comparison;
  const measures = [...MEASURES.keys()].filter((one) => found[one]);
  const measure = measures.includes(state.measure) ? state.measure : "time";
  const groups = {
    phases: "Phases",
    modules: "Layers",
    lines: "Lines",
    operators: measure === "device" ? "Kernels" : "Operators",
  };

  function groupCard([group, title]) {
    const [all, isOpen] = [found[measure][group], state.all === group];
    const rows = isOpen ? all : all.slice(0, FIRST_ROWS);
    const columns = columnsOf(data, group, rows, MEASURES.get(measure));
    const more = link(
      { view: "diff", measure, all: isOpen ? null : group },
      isOpen ? "See fewer" : `See all ${count(all.length)}`,
    );
    const body = isOpen
      ? sortableTable(rows, columns, state.sort, (sort) => remember({ sort })).node
      : table(rows, columns);
    return all.length && card(title, all.length > FIRST_ROWS && more, body);
  }

  return [
    card(
      headline,
      "",
      remarks.map((remark) => el("p.dim", remark)),
    ),
    found.warnings.map(({ message }) => note(prose(message))),
    choices(
      "Measure",
      measures.map((one) => [
        MEASURES.get(one)[0],
        { view: "diff", measure: one },
        one === measure,
      ]),
    ),
    tiles(found, found[measure].total, MEASURES.get(measure)),
    Object.entries(groups).map(groupCard),
  ];
}
