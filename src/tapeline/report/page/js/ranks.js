// Ranks side by side, and who is late.

import { el } from "./dom.js";
import { lineLink, listed, PARTS, place, quotedLine, spansLink } from "./names.js";
import { link, remember } from "./state.js";
import { number, sortableTable, table, text } from "./table.js";
import { count, duration, plural, signed, size } from "./units.js";
import { bar, card, legend, problem, prose } from "./widgets.js";

const NOTABLE_OFFSET_NS = 1e6;

function rankLink(data, { rank, pid }) {
  const process = data.processes.findIndex(
    (one) => one.rank === rank && (pid == null || one.pid === pid),
  );
  return link({ view: "timeline", process }, `rank ${rank}`);
}

function verdict(data, { ranks, straggler, per_step }) {
  if (!straggler) {
    const isKnown = ranks.some((row) => row.wait_ns != null);
    return isKnown
      ? card("No rank holds the others up", "")
      : card("Who is late is unknown", "no collective is in the trace for two ranks");
  }
  const cause = (row) => (row.file ? quotedLine(data, row) : spansLink(row.name));
  return card(
    `Rank ${straggler.rank} is late`,
    `by ${duration(straggler.cost_ns)}${per_step ? " per step" : ""}`,
    el("p", prose(straggler.message)),
    straggler.causes.length &&
      table(straggler.causes, [
        text("lost at", (row) => row.name, cause),
        number(`rank ${straggler.rank}`, "ns"),
        number("the others", "usual_ns"),
      ]),
  );
}

function sideBySide(data, { ranks, straggler, per_step, missing }, state) {
  const longest = ranks.reduce((most, row) => Math.max(most, row.step_ns), 0);
  const parts = PARTS.filter((part) => ranks.some((row) => row.parts_ns[part]));
  const badges = (row) => [
    row.rank === straggler?.rank && "late",
    row.status !== "ok" && row.status.replace("_", " "),
  ];
  const name = (row) => [
    rankLink(data, row),
    badges(row).map((word) => word && el("span.badge", word)),
  ];
  const offset = (row) =>
    Math.abs(row.clock_offset_ns) >= NOTABLE_OFFSET_NS ? row.clock_offset_ns : null;
  const columns = [
    text("rank", (row) => `${row.rank}`, name, "aside"),
    new Set(ranks.map((row) => row.host)).size > 1 &&
      text("host", (row) => row.host, undefined, "aside"),
    number(per_step ? "step" : "time", "step_ns"),
    parts.length && {
      title: "",
      value: (row) => row.step_ns,
      cell: (row) =>
        bar(
          parts.map((part) => [part, row.parts_ns[part]]),
          longest,
        ),
      style: "stretch",
    },
    ...parts.map((part) => number(part, (row) => row.parts_ns[part])),
    number("waiting", "wait_ns"),
    number("transfer", "transfer_ns"),
    number("came last", "times_last", count),
    number("clock", offset, signed(duration)),
  ];
  return card(
    plural(ranks.length, "rank") + (missing.length ? `, and ${count(missing.length)} missing` : ""),
    per_step ? "in a mean step past warm-up" : "over the run",
    legend(parts.map((part) => [part, part])),
    sortableTable(ranks, columns, state.sort, (sort) => remember({ sort })).node,
  );
}

function collectivesCard(data, { collectives }) {
  const hasGroups = new Set(collectives.map((row) => row.group_name)).size > 1;
  const columns = [
    text("name", (row) => row.name),
    text(
      "line",
      (row) => place(row.file, row.line),
      (row) => lineLink(data, row.file, row.line),
      "aside",
    ),
    hasGroups && text("group", (row) => row.group_name, undefined, "aside"),
    number("ranks", "ranks", count),
    number("calls", "calls", count),
    number("size", "bytes", size),
    number("waiting", "wait_ns"),
    text(
      "for",
      (row) => (row.late_rank == null ? "" : `rank ${row.late_rank}`),
      undefined,
      "aside",
    ),
    number("transfer", "transfer_ns"),
  ];
  return (
    collectives.length &&
    card(
      "Collectives",
      "the mean of one call on one rank",
      sortableTable(collectives, columns).node,
    )
  );
}

export function ranks(data, state) {
  const { ranks: found } = data;
  return [
    verdict(data, found),
    sideBySide(data, found, state),
    collectivesCard(data, found),
    found.health.length &&
      card(
        "Health",
        "",
        found.health.map((row) => problem(row.code, listed("rank", row.ranks), row.message)),
      ),
  ];
}
