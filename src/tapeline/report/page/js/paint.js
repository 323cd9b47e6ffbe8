// Draws a scene. The work is bounded by the pixels in view, however many spans there are.

import { color, label, rectangle, ticks } from "./canvas.js";
import { paintCurve } from "./curves.js";
import { bisect, clamp } from "./dom.js";
import { PARTS } from "./names.js";
import { HEADER, LANE, MAP_HEIGHT } from "./scene.js";
import { count, duration, moment, plural } from "./units.js";

const FADED = 0.22;
const SPARSE = 0.5;
const THINNEST_STEP = 3; // pixels in the map, which is drawn anew for every frame

function paintBox(context, scene, box, { y, height, alpha }) {
  const { boxes } = scene;
  const [look, merged] = [boxes.lookOf(box), boxes.merged[box]];
  const left = Math.max(Math.round(scene.xOf(boxes.start_ns[box])), scene.gutter);
  const width = Math.min(Math.round(scene.xOf(boxes.end(box))), scene.width) - left;
  if (width <= 0) return;
  context.globalAlpha = alpha * (merged ? SPARSE : look.tone);
  rectangle(context, look.color, left, y, width > 3 ? width - 1 : width, height);
  if (width < 28 || height < 11) return;
  context.globalAlpha = alpha < 1 ? 0.45 : 1;
  const title = merged ? plural(merged, "short span") : width > 150 ? look.longTitle : look.title;
  label(
    context,
    merged || alpha < 1 ? "text" : "ink",
    title,
    left + 4,
    y + (height + 1) / 2,
    width - 6,
  );
}

/** Boxes thinner than a pixel share one, which is paler where they fill little of it. */
function paintLane(context, scene, lane, strip) {
  const { y, height, alpha } = strip;
  const { boxes, scale } = scene;
  const run = { left: 0, right: 0, color: null, alpha };
  const flush = () => {
    context.globalAlpha = run.alpha;
    if (run.color) rectangle(context, run.color, run.left, y, run.right - run.left, height);
  };
  let position = Math.max(0, boxes.firstFrom(lane, scene.from) - 1);
  while (position < lane.boxes.length && boxes.start_ns[lane.boxes[position]] < scene.to) {
    const box = lane.boxes[position];
    if (boxes.dur_ns[box] * scale >= 2) {
      paintBox(context, scene, box, strip);
      position++;
      continue;
    }
    const x = Math.floor(scene.xOf(boxes.start_ns[box]));
    let next = boxes.firstFrom(lane, scene.timeAt(x + 1), position + 1);
    if (boxes.dur_ns[lane.boxes[next - 1]] * scale >= 2) next--;
    const filled = (lane.covered[next] - lane.covered[position]) * scale;
    const { color: name, tone } = boxes.lookOf(box);
    const shade = scene.matches ? alpha : filled < 0.25 || boxes.merged[box] ? SPARSE : tone;
    if (x > run.right || name !== run.color || shade !== run.alpha) {
      flush();
      Object.assign(run, { left: x, color: name, alpha: shade });
    }
    run.right = Math.max(x + 1, Math.round(scene.xOf(boxes.end(lane.boxes[next - 1]))));
    position = next;
  }
  flush();
  context.globalAlpha = 1;
}

function paintThread(context, scene, row, top, bottom) {
  const matches = scene.matchLanes?.get(row.thread);
  for (let index = 0; index < row.shown; index++) {
    const [y, height] = [top + 3 + index * row.laneHeight, row.laneHeight - 1];
    if (y + height < HEADER || y > bottom || !row.lanes[index]) continue;
    paintLane(context, scene, row.lanes[index], { y, height, alpha: scene.matches ? FADED : 1 });
    if (matches?.[index]) paintLane(context, scene, matches[index], { y, height, alpha: 1 });
  }
}

function paintSteps(context, scene, { steps }, y) {
  let index = bisect(0, steps.length, (one) => steps[one].end_ns > scene.from);
  for (let done = 0; steps[index]?.start_ns < scene.to; index++) {
    const { step, count: many, start_ns, end_ns, dur_ns } = steps[index];
    const left = Math.max(Math.round(scene.xOf(start_ns)), scene.gutter, done);
    const width = Math.min(Math.round(scene.xOf(end_ns)), scene.width) - left;
    if (width < 1) continue;
    done = left + width;
    rectangle(context, "raised", left, y + 3, width > 3 ? width - 1 : width, LANE - 1);
    const name =
      many > 1 ? `steps ${step} to ${step + many - 1}` : `step ${step} · ${duration(dur_ns)}`;
    if (width > 22)
      label(context, "text", width > 110 ? name : `${step}`, left + 4, y + 3 + LANE / 2, width - 6);
  }
}

function paintMarks(context, scene, { marks }, y) {
  const firstFrom = (ns, low) => bisect(low, marks.length, (one) => marks[one].time_ns >= ns);
  for (let index = firstFrom(scene.from, 0); marks[index]?.time_ns <= scene.to; ) {
    const { name, time_ns } = marks[index];
    const x = Math.round(scene.xOf(time_ns));
    index = firstFrom(scene.timeAt(x + 3), index + 1);
    const room = Math.min(scene.xOf(marks[index]?.time_ns ?? scene.to), scene.width) - x - 10;
    rectangle(context, "accent", x - 1, y + 4, 2, LANE - 2);
    if (room > 20) label(context, "text", name, x + 5, y + 3 + LANE / 2, room);
  }
}

function paintGaps(context, scene, { gaps }, y) {
  for (const gap of gaps) {
    const [left, right] = gap.map((ns) => clamp(scene.xOf(ns), 0, scene.width));
    rectangle(context, "counter", left, y + 3, right - left, LANE - 1);
  }
}

function paintValues(context, scene, row, y) {
  const area = {
    x: scene.gutter,
    y: y + 4,
    width: scene.width - scene.gutter,
    height: row.height - 6,
  };
  paintCurve(context, row.curve, area, scene.from, scene.to);
}

const PAINTERS = {
  thread: paintThread,
  steps: paintSteps,
  marks: paintMarks,
  gaps: paintGaps,
  curve: paintValues,
};

function paintTitle(context, scene, row, y) {
  const { gutter, width } = scene;
  if (row.kind === "process") {
    rectangle(context, "raised", 0, y, width, row.height);
    context.save();
    context.font = `600 12px ${color("sans")}`;
    const title = `${row.isOpen ? "▾" : "▸"}  ${row.title}`;
    label(context, "text", title, 10, y + 14, width - 20);
    const after = context.measureText(title).width + 22;
    context.restore();
    if (after < width - 60) label(context, "dim", row.detail, after, y + 14, width - after);
    return;
  }
  rectangle(context, "card", 0, y, gutter, row.height);
  rectangle(context, "line", 0, y + row.height - 1, width, 1);
  // A tall row keeps its name in view.
  const top = clamp(HEADER, y, y + row.height - (row.canOpen ? 40 : 24));
  label(context, "text", row.title, 10, top + 12, gutter - 16);
  if (row.curve) label(context, "dim", `to ${row.format(row.curve.high)}`, 10, y + 26, gutter - 16);
  if (row.canOpen) {
    const text = row.isOpen ? "▴ squeeze" : `▾ expand ${count(row.lanes.length)} levels`;
    label(context, "accent", text, 10, top + 28, gutter - 16);
  }
}

function paintSelection(context, scene) {
  const { boxes, selected } = scene;
  const top = (box) => scene.placeOf(box).y + HEADER - scene.scroll;
  const middle = (box) => top(box) + scene.placeOf(box).height / 2;
  // Far outside the canvas, a curve is slow to draw and no different to see.
  const xOf = (ns) => clamp(scene.xOf(ns), -4 * scene.width, 5 * scene.width);
  const outline = (box) => {
    const left = xOf(boxes.start_ns[box]);
    context.strokeRect(
      left,
      top(box),
      Math.max(xOf(boxes.end(box)) - left, 1),
      scene.placeOf(box).height,
    );
  };
  context.strokeStyle = context.fillStyle = color("text");
  context.lineWidth = 1.2;
  for (const { source, target, other, isOutgoing } of scene.links) {
    // An arrow of a span inside the selected one is drawn from the selected one.
    const [x1, y1] = [
      xOf(Math.min(boxes.end(source), boxes.start_ns[target])),
      middle(isOutgoing ? selected : source),
    ];
    const [x2, y2] = [xOf(boxes.start_ns[target]), middle(isOutgoing ? target : selected)];
    const reach = clamp(Math.abs(x2 - x1) / 2, 24, 160);
    const sag = Math.abs(y2 - y1) < 2 * LANE ? reach / 3 : 0;
    context.beginPath();
    context.moveTo(x1, y1);
    context.bezierCurveTo(x1 + reach, y1 + sag, x2 - reach, y2 + sag / 2, x2 - 6, y2);
    context.stroke();
    context.beginPath();
    context.moveTo(x2, y2);
    context.lineTo(x2 - 8, y2 - 4);
    context.lineTo(x2 - 8, y2 + 4);
    context.fill();
    outline(other);
  }
  context.lineWidth = 2;
  outline(selected);
}

/** The whole run, with its steps and the part that is in view. */
function paintMap(context, scene) {
  const { gutter, width, start, end } = scene;
  const xOf = (ns) =>
    Math.round(gutter + clamp((ns - start) / (end - start), 0, 1) * (width - gutter));
  rectangle(context, "raised", gutter, 4, width - gutter, MAP_HEIGHT - 6);
  label(context, "dim", `whole run`, 10, MAP_HEIGHT / 2 + 1, gutter - 16);
  let done = 0;
  for (const step of scene.mainSteps) {
    const left = Math.max(xOf(step.start_ns), done);
    const across = xOf(step.end_ns) - left;
    if (across < THINNEST_STEP) continue;
    done = left + across;
    let y = MAP_HEIGHT - 2;
    for (const part of PARTS) {
      const height = (step.parts_ns[part] / (step.dur_ns || 1)) * (MAP_HEIGHT - 6);
      y -= height;
      if (height >= 0.25)
        rectangle(context, part, left, y, across > 4 ? across - 1 : across, height);
    }
  }
  const [left, right] = [xOf(scene.from), xOf(scene.to)];
  context.globalAlpha = 0.55;
  rectangle(context, "card", gutter, 0, left - gutter, MAP_HEIGHT);
  rectangle(context, "card", right, 0, width - right, MAP_HEIGHT);
  context.globalAlpha = 1;
  context.strokeStyle = color("text");
  context.lineWidth = 1;
  context.strokeRect(left + 0.5, 2.5, Math.max(right - left - 1, 1), MAP_HEIGHT - 3);
}

export function paintScene(context, scene, width, height) {
  Object.assign(scene, { width, gutter: width < 560 ? 84 : 148 });
  const { step, values } = ticks(scene.from, scene.to, (width - scene.gutter) / 110);
  const bottom = Math.min(height, HEADER + scene.height - scene.scroll);
  for (const ns of values)
    rectangle(context, "line", Math.round(scene.xOf(ns)), HEADER, 1, bottom - HEADER);

  const top = (row) => HEADER + row.y - scene.scroll;
  const rows = scene.rows.filter((row) => top(row) + row.height > HEADER && top(row) < height);
  for (const row of rows) PAINTERS[row.kind]?.(context, scene, row, top(row), height);
  for (const row of rows) paintTitle(context, scene, row, top(row));
  if (scene.selected != null) {
    context.save();
    context.beginPath();
    context.rect(scene.gutter, HEADER, width, height);
    context.clip();
    paintSelection(context, scene);
    context.restore();
  }

  rectangle(context, "card", 0, 0, width, HEADER);
  rectangle(context, "line", 0, HEADER - 1, width, 1);
  paintMap(context, scene);
  label(
    context,
    "dim",
    `${duration(scene.to - scene.from)} in view`,
    10,
    HEADER - 11,
    scene.gutter - 12,
  );
  for (const ns of values) {
    const x = Math.round(scene.xOf(ns));
    rectangle(context, "dim", x, HEADER - 7, 1, 6);
    if (x < width - 50) label(context, "dim", moment(ns, step), x + 4, HEADER - 11);
  }
}
