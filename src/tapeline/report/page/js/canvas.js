// Drawing on a canvas: its size, the theme's colours, axes and text.

import { el, printable } from "./dom.js";

const colors = new Map();

/** The value of a custom property of the style sheet. */
export function color(name) {
  if (!colors.has(name)) {
    colors.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
  }
  return colors.get(name);
}

export function themeChanged() {
  colors.clear();
  for (const canvas of document.querySelectorAll("canvas"))
    canvas.dispatchEvent(new Event("stale"));
}

/** A canvas that `paint(context, width, height)` fills, at most once a frame. */
export function surface(attributes, paint) {
  const node = el("canvas", { tabindex: 0, role: "application", ...attributes });
  const context = node.getContext("2d");
  let isDue = false;

  function draw() {
    isDue = false;
    const { clientWidth: width, clientHeight: height } = node;
    if (!width || !height) return;
    const [across, down] = [width, height].map((side) => Math.round(side * devicePixelRatio));
    if (node.width !== across || node.height !== down) [node.width, node.height] = [across, down];
    context.setTransform(across / width, 0, 0, down / height, 0, 0);
    context.clearRect(0, 0, width, height);
    context.font = `11px ${color("sans")}`;
    context.textBaseline = "middle";
    paint(context, width, height);
  }

  function redraw() {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  }

  new ResizeObserver(draw).observe(node);
  node.addEventListener("stale", redraw);
  return { node, redraw };
}

export function rectangle(context, name, x, y, width, height) {
  context.fillStyle = color(name);
  context.fillRect(x, y, width, height);
}

/** Cut at its end to fit `room`. */
export function label(context, name, text, x, y, room = Infinity, align = "left") {
  // No character is narrower than this, so the rest of a long name need not be measured.
  const start = printable(text.slice(0, Math.ceil(room / 3)));
  let shown = start;
  for (let width = context.measureText(shown).width; width > room; ) {
    const length = Math.floor(((shown.length - 1) * room) / width) - 1;
    if (length < 2) return;
    shown = `${start.slice(0, length)}…`;
    width = context.measureText(shown).width;
  }
  context.fillStyle = color(name);
  context.textAlign = align;
  context.fillText(shown, x, y);
}

/** At most about `most` round values from `from` to `to`, and the step between them. */
export function ticks(from, to, most, isBinary = false) {
  const least = Math.max((to - from) / Math.max(most, 1), 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = isBinary
    ? 2 ** Math.ceil(Math.log2(least))
    : [1, 2, 5, 10].map((digit) => digit * power).find((one) => one >= least);
  const first = Math.ceil(from / step);
  const length = Math.max(0, Math.floor(to / step) - first + 1);
  return { step, values: Array.from({ length }, (_, index) => (first + index) * step) };
}

/** Lines across `area`, each with its value at the left. */
export function valueAxis(context, area, highest, format, isBinary) {
  for (const value of ticks(0, highest, area.height / 36, isBinary).values) {
    const y = Math.round(area.y + area.height * (1 - value / highest));
    rectangle(context, "line", area.x, y, area.width, 1);
    label(context, "dim", value ? format(value) : "0", area.x - 8, y, Infinity, "right");
  }
}
