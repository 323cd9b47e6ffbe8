// The whole run in stages, and each kind of step.

import { el } from "./dom.js";
import { lineLink } from "./names.js";
import { number, table, text } from "./table.js";
import { count, duration, share } from "./units.js";
import { bar, card, legend } from "./widgets.js";

const STAGES = new Map([
  ["startup", ["plain", "start-up"]],
  ["train", ["forward", "training"]],
  ["inference", ["backward", "inference"]],
  ["generation", ["data", "generation or rollouts"]],
  ["evaluation", ["optimizer", "evaluation"]],
  ["checkpoint", ["comm", "checkpoints"]],
  ["other", ["other", "the rest"]],
]);
const STARTUP = new Map([
  ["imports", "importing"],
  ["weights", "loading weights"],
  ["compile", "compiling"],
  ["first_call", "the first call"],
  ["setup", "other set-up"],
]);
const PARTS_SHOWN = 5;
const KINDS_SHOWN = 10;

function startupOf({ startup }) {
  const part = (one) => `${STARTUP.get(one.kind)} ${one.package ?? ""} ${duration(one.total_ns)}`;
  return el("p.dim", `Start-up: ${startup.parts.slice(0, PARTS_SHOWN).map(part).join(", ")}.`);
}

function costliestOf(data, { kind, lines: [first] }) {
  const title = `In ${STAGES.get(kind)[1]}, the most is at `;
  return first && el("p.dim", title, lineLink(data, first.file, first.line), ".");
}

function kindsOf(kinds) {
  const name = ({ kind, model }) => `${kind}${model ? ` of ${model}` : ""}`;
  return table(kinds.slice(0, KINDS_SHOWN), [
    text("kind", name),
    number("times", "count", count),
    number("each", "mean_ns"),
    number("items a second", "items_per_s", (rate) =>
      rate < 100 ? rate.toPrecision(3) : count(rate),
    ),
  ]);
}

export function stagesCard(data) {
  const { stages, steps, dur_ns } = data.summary;
  const entry = ({ kind, total_ns }) => [
    ...STAGES.get(kind),
    `${duration(total_ns)} · ${share(total_ns, dur_ns)}`,
  ];
  const parts = stages.map(({ kind, total_ns }) => [STAGES.get(kind)[0], total_ns]);
  const notable = stages.filter((one) => one.total_ns >= 0.15 * dur_ns);
  return (
    stages.length > 1 &&
    card(
      "The whole run",
      "",
      el("div.wide", bar(parts, dur_ns)),
      legend(stages.map(entry)),
      notable.map((one) => (one.startup ? startupOf(one) : costliestOf(data, one))),
      steps?.kinds.length > 1 && kindsOf(steps.kinds),
    )
  );
}
