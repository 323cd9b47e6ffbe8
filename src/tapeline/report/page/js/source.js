// The functions that had a cost, with each line's cost in the margin.

import { isOnDevice } from "./costs.js";
import { el, percent } from "./dom.js";
import { findingOf } from "./findings.js";
import { baseName, coloured, shortName } from "./names.js";
import { href, link } from "./state.js";
import { number, table, tableOf, text, usedColumns } from "./table.js";
import { count, duration, flops, plural, size } from "./units.js";
import { bar, card, choices, empty, legend, note } from "./widgets.js";

const MARGINS = [
  number("hits", "hits", count),
  number("time", "time_ns"),
  number("forward", "forward_ns"),
  number("backward", "backward_ns"),
  number("device", "device_ns"),
  number("work", "flops", flops),
  number("allocated", "alloc_bytes", size),
].map((column) => ({ ...column, style: column.title === "time" ? "cost" : "cost.spare" }));

/** A line's own time is solid, and that of what it calls is pale. */
function heatOf({ lines, own_ns }) {
  const hottest = Object.values(own_ns).reduce((most, ns) => Math.max(most, ns), 1);
  const onDevice = isOnDevice(lines);
  return (cost) => {
    const own = own_ns[cost.line];
    const called = onDevice ? 0 : Math.min(cost.time_ns, hottest) - own;
    return [
      bar(
        [
          ["heat", own],
          ["heat-pale", called],
        ],
        hottest,
      ),
      own / hottest,
    ];
  };
}

/** What a line ran, and what was found about it. */
function lineDetails(data, { file, operators }, line, findings) {
  const spans = (name) => link({ view: "timeline", file, line, name }, shortName(name));
  return [
    findings.map((finding) => findingOf(data, finding)),
    operators[line] &&
      table(operators[line], [
        text(
          "costliest operators",
          (row) => row[0],
          (row) => spans(row[0]),
        ),
        number("calls", 1, count),
        number("device", 3),
        number("self", 2),
      ]),
    el(
      "nav.links",
      { "aria-label": "Line" },
      link({ view: "timeline", file, line }, "Its spans on the timeline"),
    ),
  ];
}

/** Each line's pieces, by its number. */
function textsOf({ excerpts }) {
  return new Map(
    excerpts.flatMap(([first, lines]) =>
      lines.map((pieces, index) => [first + index, pieces.map(coloured)]),
    ),
  );
}

function listing(data, source, state) {
  const { file } = source;
  const texts = textsOf(source);
  const costs = new Map(source.lines.map((row) => [row.line, row]));
  const margins = usedColumns(source.lines, MARGINS);
  const heated = heatOf(source);
  const columns = [
    ...margins,
    { title: "", style: "heat" },
    { title: "line" },
    { title: "", style: "code" },
  ];
  const across = (style, ...children) => el(style, el("td", { colspan: columns.length }, children));
  const numbers = [...new Set([...texts.keys(), ...costs.keys()])].sort((a, b) => a - b);

  const rows = numbers.map((line, index) => {
    const [cost, isChosen] = [costs.get(line), `${line}` === state.line];
    const findings = data.summary.findings.filter((one) => one.file === file && one.line === line);
    const target = href({ view: "source", file, line: isChosen ? null : line });
    const [heatBar, heat] = cost ? heated(cost) : [null, 0];
    const row = el(
      isChosen ? "tr.chosen" : "tr",
      margins.map((column) => el(`td.${column.style}`, cost && column.cell(cost))),
      el("td.heat", heatBar),
      el(
        "td.dim",
        cost ? el("a", { href: target, "aria-expanded": isChosen }, `${line}`) : `${line}`,
      ),
      el(
        "td.code",
        texts.get(line),
        findings.map((finding) => el("span.badge", finding.code)),
      ),
    );
    row.style.setProperty("--heat-share", percent(heat * 0.22, 1));
    if (cost) {
      row.classList.add("costly");
      row.addEventListener("click", (event) => {
        if (!event.target.closest("a") && getSelection().isCollapsed)
          row.querySelector("a").click();
      });
    }
    const skipped = line - (numbers[index - 1] ?? 0) - 1;
    return [
      skipped > 0 && texts.size > 0 && across("tr.gap.dim", `⋯ ${plural(skipped, "line")}`),
      row,
      isChosen && across("tr.details", el("div", lineDetails(data, source, line, findings))),
    ];
  });
  return el("div.listing", tableOf(columns, el("tbody", rows)));
}

function hottestLines({ file, own_ns }) {
  const lines = Object.entries(own_ns)
    .filter(([, ns]) => ns)
    .sort((a, b) => b[1] - a[1])
    .slice(0, 6);
  const item = ([line, ns]) =>
    el("span", link({ view: "source", file, line }, `line ${line}`), ` ${duration(ns)}`);
  return (
    lines.length > 1 &&
    el("nav.links.dim", { "aria-label": "Hottest lines" }, "Hottest:", lines.map(item))
  );
}

export function source(data, state) {
  if (!data.files.length) {
    const advice = data.is_imported
      ? "In torch.profiler, set `with_stack=True`. Or record with `tapeline run train.py`, which keeps the source too."
      : "Record a run that is long enough to be sampled, without `--no-stacks` and `--no-sample`.";
    return empty("The trace has no lines of your own code", advice);
  }
  const chosen = data.files.find((one) => one.file === state.file) ?? data.files[0];
  const option = ({ file, is_library }) => {
    const hasTwin = data.files.some(
      (one) => one.file !== file && baseName(one.file) === baseName(file),
    );
    const name = hasTwin ? file.split("/").slice(-2).join("/") : baseName(file);
    return [
      [name, is_library && el("small", "library")],
      { view: "source", file },
      file === chosen.file,
    ];
  };
  const why = data.is_imported
    ? "An imported trace has no source. tapeline run keeps it."
    : "This file's text is not in the page: it is a library's, the run had --no-source, or the overview's health says why.";
  return [
    choices("File", data.files.map(option)),
    card(
      baseName(chosen.file),
      chosen.file,
      !chosen.excerpts.length && note(why),
      legend(
        isOnDevice(chosen.lines)
          ? [["heat", "device time that the line launched"]]
          : [
              ["heat", "the line's own time, backward pass included"],
              ["heat-pale", "what it calls"],
            ],
      ),
      hottestLines(chosen),
      listing(data, chosen, state),
      el(
        "p.dim",
        "Over the whole run. Time includes what a line calls. Backward time is on the forward line. The page holds only the functions that had a cost.",
      ),
    ),
  ];
}
