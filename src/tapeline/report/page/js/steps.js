// Steps as stacked bars.

import { label, rectangle, surface, ticks, valueAxis } from "./canvas.js";
import { clamp, el } from "./dom.js";
import { PARTS, stepLink } from "./names.js";
import { go } from "./state.js";
import { count, duration } from "./units.js";
import { bar, facts, hideTip, showTip, swatch } from "./widgets.js";

const MARGIN = { left: 56, top: 16, bottom: 22 };
const WIDEST_BAR = 64;

function stepTitle({ step, count: steps, warm_up }) {
  const which = steps > 1 ? `Mean of steps ${step} to ${step + steps - 1}` : `Step ${step}`;
  return which + (warm_up ? " (warm-up)" : "");
}

export function showStepTip(point, step) {
  const pair = (part) => [
    el("span", swatch(part), part),
    step.parts_ns[part] && duration(step.parts_ns[part]),
  ];
  showTip(point, `${stepTitle(step)}: ${duration(step.dur_ns)}`, facts(PARTS.map(pair)));
}

/** For a few steps, which would be lost in a chart. */
export function stepRows(steps) {
  const longest = Math.max(...steps.map((step) => step.dur_ns));
  const row = (step) => {
    const parts = bar(
      PARTS.map((part) => [part, step.parts_ns[part]]),
      longest,
    );
    parts.addEventListener("pointermove", (event) => showStepTip(event, step));
    parts.addEventListener("pointerleave", hideTip);
    return [stepLink(step, stepTitle(step)), parts, el("span", duration(step.dur_ns))];
  };
  return el("div.bars", steps.map(row));
}

/** A warm-up step that compiled for a minute must not flatten all the others. */
function axisTop(steps) {
  const longest = (some) => some.reduce((most, step) => Math.max(most, step.dur_ns), 1);
  const steady = steps.filter((step) => !step.warm_up);
  return Math.min(longest(steps), 1.6 * longest(steady.length ? steady : steps));
}

export function stepChart(steps) {
  const highest = axisTop(steps);
  let [chosen, pitch] = [-1, 1];

  function paint(context, width, height) {
    const area = {
      x: MARGIN.left,
      y: MARGIN.top,
      width: width - MARGIN.left,
      height: height - MARGIN.top - MARGIN.bottom,
    };
    pitch = area.width / steps.length;
    const thickness = Math.min(pitch > 5 ? Math.round(pitch * 0.74) : Math.ceil(pitch), WIDEST_BAR);
    const left = (index) => Math.round(area.x + (index + 0.5) * pitch - thickness / 2);
    if (chosen >= 0) rectangle(context, "hover", area.x + chosen * pitch, 0, pitch, height);
    valueAxis(context, area, highest, duration);
    steps.forEach((step, index) => {
      context.globalAlpha = step.warm_up ? 0.5 : 1;
      let y = area.y + area.height;
      for (const part of PARTS) {
        const top = Math.max(area.y, y - (step.parts_ns[part] / highest) * area.height);
        rectangle(
          context,
          part,
          left(index),
          Math.round(top),
          thickness,
          Math.round(y) - Math.round(top),
        );
        y = top;
      }
      context.globalAlpha = 1;
      if (step.dur_ns > highest) {
        const text = index ? "▲" : `▲ ${duration(step.dur_ns)}`;
        label(context, "dim", text, left(index) + thickness / 2 - 5, area.y - 8);
      }
    });
    for (const index of ticks(0, steps.length - 1, (steps.length * pitch) / 56).values) {
      const x = left(index) + thickness / 2;
      label(context, "dim", count(steps[index].step), x, height - 9, Infinity, "center");
    }
  }

  function choose(index, point) {
    chosen = steps[index] ? index : -1;
    if (chosen < 0) hideTip();
    else showStepTip(point, steps[chosen]);
    redraw();
  }

  function open() {
    const step = steps[chosen];
    if (step) go({ view: "timeline", t: `${step.start_ns}:${step.end_ns}`, process: step.process });
  }

  function onkeydown(event) {
    if (event.key === "Enter") open();
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    const index = clamp(chosen + move, 0, steps.length - 1);
    const { left, top } = node.getBoundingClientRect();
    choose(index, { clientX: left + MARGIN.left + (index + 0.5) * pitch, clientY: top });
  }

  const point = (event) => choose(Math.floor((event.offsetX - MARGIN.left) / pitch), event);
  const { node, redraw } = surface(
    {
      class: "chart steps",
      "aria-label": "Each step's time by phase. Arrow keys choose a step, and Enter opens it.",
      onpointermove: point,
      onpointerdown: point,
      onpointerleave: () => choose(-1),
      onblur: () => choose(-1),
      onclick: open,
      onkeydown,
    },
    paint,
  );
  return node;
}
