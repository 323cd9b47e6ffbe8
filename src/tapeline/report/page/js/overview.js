// The summary: findings, steps, where the time went, and health.

import { isOnDevice, leadingColumns } from "./costs.js";
import { el } from "./dom.js";
import { findingOf } from "./findings.js";
import {
  lineLink,
  listed,
  moduleLink,
  PARTS,
  processName,
  quotedLine,
  shortName,
  spansLink,
  stepLink,
} from "./names.js";
import { stagesCard } from "./stages.js";
import { link } from "./state.js";
import { stepChart, stepRows } from "./steps.js";
import { number, table, text } from "./table.js";
import { count, duration, plural, share, size } from "./units.js";
import { bar, card, choices, empty, legend, problem, prose, tile } from "./widgets.js";

const FEW_STEPS = 5;

function tiles({ summary }) {
  const { steps, peak, compiling, devices, overhead } = summary;
  const warmUp = steps?.warm_up ? ` after ${count(steps.warm_up)} of warm-up` : "";
  const processes = summary.processes > 1 ? ` in ${plural(summary.processes, "process")}` : "";
  return el(
    "div.tiles",
    steps &&
      tile(
        summary.rank == null ? "A step takes" : `A step of rank ${summary.rank} takes`,
        duration(steps.mean_ns),
        `mean of ${count(steps.count)}${warmUp}`,
      ),
    tile("The run took", duration(summary.dur_ns), plural(summary.spans, "span") + processes),
    devices.slice(0, 1).map((use) => {
      const busy = share(use.busy_ns, use.span_ns) || "0%";
      return tile(
        `${use.device ?? "The device"} was busy`,
        busy,
        `of ${duration(use.span_ns)}${use.steps ? " per step" : ""}`,
      );
    }),
    peak &&
      tile(
        "Peak memory",
        size(peak.bytes),
        `of tensors on ${peak.device}${peak.step == null ? "" : `, in step ${peak.step}`}`,
      ),
    compiling &&
      tile("Compiling took", duration(compiling.total_ns), plural(compiling.compilations, "time")),
    overhead &&
      tile(
        "Recording added about",
        duration(overhead.ns),
        `${share(overhead.ns, overhead.of_ns)} of ${summary.per_step ? "a step" : "the run"}`,
      ),
  );
}

function stepsCard(data, state) {
  const { summary } = data;
  if (!data.steps.length) {
    const advice =
      "They are found by optimizer steps or model calls. Or call `tapeline.step()` after each.";
    return card("Steps", "", el("p.dim", "The trace has no steps. ", prose(advice)));
  }
  const owners = [...new Set(data.steps.map((step) => step.process))];
  const process = owners.find((one) => `${one}` === state.process) ?? summary.process;
  const option = (one) => {
    const { rank } = data.processes[one];
    const name = rank == null ? `${one} ${processName(data, one)}` : `rank ${rank}`;
    return [name, { view: "overview", process: one }, one === process];
  };
  const { parts_ns, kinds, found_by, outside_ns, outside_file, outside_line } = summary.steps;
  const { in_full, in_full_mean_ns } = kinds[0];
  const hasTimed = in_full < summary.steps.count;
  const isMain = process === summary.process;
  const mean = (part) =>
    isMain && `${duration(parts_ns[part])} · ${share(parts_ns[part], in_full_mean_ns)}`;
  const steps = data.steps.filter((step) => step.process === process);
  const parts = PARTS.filter((part) => steps.some((step) => step.parts_ns[part]));
  return card(
    "Steps",
    `found by ${found_by}${hasTimed ? "; only those that were recorded in full" : ""}`,
    choices("Process", owners.map(option)),
    legend(parts.map((part) => [part, part, mean(part)])),
    steps.length > FEW_STEPS ? stepChart(steps) : stepRows(steps),
    isMain &&
      el(
        "nav.links",
        { "aria-label": "Steps" },
        stepLink(data.typical_step, `A typical step (${data.typical_step.step})`),
        in_full > 1 &&
          stepLink(
            data.slowest_step,
            `The slowest${hasTimed ? " in full" : ""} (${data.slowest_step.step})`,
          ),
        outside_ns > 0 &&
          el(
            "span.dim",
            `The rest of the run took ${duration(outside_ns)}`,
            outside_file && [", most at ", lineLink(data, outside_file, outside_line)],
          ),
      ),
  );
}

function deviceCard(use, byPhase) {
  const phases = PARTS.filter((part) => byPhase?.[part]).map(
    (part) => `${part} ${duration(byPhase[part])}`,
  );
  const parts = [
    ["plain", "busy", use.busy_ns],
    ["heat", "idle: the host had not launched the next kernel", use.unlaunched_ns],
    ["heat-pale", "idle: the next kernel had not begun", use.queued_ns],
    ["counter", "idle: the trace lacks the launch", use.unexplained_ns],
  ].filter(([, , ns]) => ns);
  const hidden = `${share(use.overlap_ns, use.comm_ns)} of it hidden by compute`;
  const activities = use.host
    .map(({ name, ns }) => `${shortName(name)} ${duration(ns)}`)
    .join(", ");
  return card(
    `Device ${use.device ?? ""}${use.steps ? ", per step" : ""}`,
    use.comm_ns && `communication ${duration(use.comm_ns)}, ${hidden}`,
    el(
      "div.wide",
      bar(
        parts.map(([color, , ns]) => [color, ns]),
        use.span_ns,
      ),
    ),
    legend(parts.map(([color, name, ns]) => [color, name, duration(ns)])),
    phases.length &&
      el("p.dim", `Device work by the phase that launched it: ${phases.join(", ")}.`),
    activities && el("p.dim", `Before it launched, the host was in: ${activities}.`),
  );
}

function leaders(data) {
  const { lines, modules, operators, devices, per_step } = data.summary;
  function leader(
    title,
    rows,
    more,
    name,
    [hostKey, deviceKey = "device_ns"],
    per = per_step ? "per step" : "time",
  ) {
    const onDevice = isOnDevice(rows);
    const columns = onDevice
      ? [...leadingColumns(`device ${per}`, deviceKey, rows), number("host", hostKey)]
      : leadingColumns(per, hostKey, rows);
    const shown = table(rows, [name, ...columns]);
    return rows.length && card(title, link(more, "See all"), shown);
  }
  const line = text(
    "line",
    (row) => row.file,
    (row) => quotedLine(data, row),
  );
  const module = text(
    "module",
    (row) => row.model,
    (row) => moduleLink(row.model, row.module),
  );
  const name = text(
    "name",
    (row) => row.name,
    (row) => spansLink(row.name),
  );
  const own = per_step ? ["self_per_step_ns", "device_per_step_ns"] : ["self_ns"];
  const [use] = devices;
  return el(
    "div.columns",
    leader("Lines", lines, { view: "tables", table: "line" }, line, ["self_ns"]),
    leader("Layers", modules, { view: "layers" }, module, ["total_ns"]),
    leader("Operators", operators, { view: "tables" }, name, own),
    use &&
      leader(
        "Kernels",
        use.kernels,
        { view: "tables", table: "kernel" },
        name,
        ["total_ns"],
        use.steps ? "per step" : "time",
      ),
  );
}

function healthCard({ health }) {
  const entry = ({ code, count: times, processes, message }) => {
    const details = [
      listed("process", processes),
      times > Math.max(1, processes.length) && plural(times, "time"),
    ];
    return problem(code, details.filter(Boolean).join("; "), message);
  };
  const allWell = el("p.dim", "Nothing was lost, cut or guessed.");
  return card("Health", "", health.length ? health.map(entry) : allWell);
}

export function overview(data, state) {
  const { summary } = data;
  if (!summary.spans && !summary.lines.length) {
    const advice =
      "Record a program with `tapeline run train.py`, or open a trace of torch.profiler's.";
    return [empty("The trace has no spans or samples", advice), healthCard(summary)];
  }
  const findings = summary.findings.map((finding) => findingOf(data, finding));
  return [
    tiles(data),
    findings.length && card("Findings", "worst first", el("div.findings", findings)),
    stagesCard(data),
    stepsCard(data, state),
    summary.devices.map((use, index) =>
      deviceCard(use, index ? null : summary.steps?.device_parts_ns),
    ),
    leaders(data),
    !findings.length && card("Findings", "", el("p.dim", "No rule found anything worth fixing.")),
    healthCard(summary),
  ];
}
