// Values over time. A value holds until the next one, and a pixel shows its highest moment.

import { color, rectangle } from "./canvas.js";
import { bisect, el } from "./dom.js";
import { size } from "./units.js";
import { facts, swatch } from "./widgets.js";

// From the bottom of the stack up: what lasts longest comes first.
const ROLES = ["parameter", "optimizer", "gradient", "other", "activation", "temporary"];

export function rolesOf(heap) {
  return ROLES.filter((role) => role in heap.by_role);
}

export function heapCurve(data, heap) {
  const layers = rolesOf(heap).map((role) => [role, heap.by_role[role]]);
  const values = heap.time_ns.map((_, row) =>
    layers.reduce((sum, [, bytes]) => sum + bytes[row], 0),
  );
  const end = data.processes[heap.process].end_ns;
  return { times: heap.time_ns, values, layers, end, low: 0, high: heap.peak.bytes || 1 };
}

export function counterCurve(data, counter) {
  const known = counter.values.filter((value) => value != null);
  const low = known.reduce((a, b) => Math.min(a, b), 0);
  const high = known.reduce((a, b) => Math.max(a, b), low);
  const end = data.processes[counter.process].end_ns;
  return {
    times: counter.time_ns,
    values: counter.values,
    end,
    low,
    high: high > low ? high : low + 1,
  };
}

/** The row of the highest value from `from` to `to`, or -1. */
export function highestRow({ times, values, end }, from, to) {
  if (from > end) return -1;
  let best = bisect(0, times.length, (row) => times[row] > from) - 1;
  for (let row = best + 1; times[row] < to; row++) {
    if (values[best] == null || values[row] > values[best]) best = row;
  }
  return values[best] == null ? -1 : best;
}

export function paintCurve(context, curve, area, from, to) {
  const [perPixel, bottom] = [(to - from) / area.width, area.y + area.height];
  const scale = area.height / (curve.high - curve.low);
  const rows = Array.from({ length: Math.floor(area.width) }, (_, x) =>
    highestRow(curve, from + x * perPixel, from + (x + 1) * perPixel),
  );
  // Each run of pixels that show the same row.
  const runs = [];
  rows.forEach((row, x) => {
    if (row === rows[x - 1] && row >= 0) runs.at(-1).width++;
    else if (row >= 0) runs.push({ row, x: area.x + x, width: 1, y: bottom });
  });
  for (const [name, values] of curve.layers ?? [["counter", curve.values]]) {
    context.fillStyle = color(name);
    for (const run of runs) {
      const height = (values[run.row] - curve.low) * scale;
      run.y -= height;
      context.fillRect(
        run.x,
        Math.round(run.y),
        run.width,
        Math.round(run.y + height) - Math.round(run.y),
      );
    }
  }
  for (const run of curve.layers ? [] : runs) {
    rectangle(context, "dim", run.x, Math.round(run.y), run.width, 1);
  }
}

export function rolesAt(curve, row) {
  const pair = ([role, bytes]) => [el("span", swatch(role), role), bytes[row] && size(bytes[row])];
  return facts(curve.layers.toReversed().map(pair));
}
