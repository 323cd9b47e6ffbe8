// What the timeline shows: its rows, the stretch of time in view, and what is selected.

import { Boxes } from "./boxes.js";
import { counterCurve, heapCurve } from "./curves.js";
import { clamp } from "./dom.js";
import { processName, threadName } from "./names.js";
import { size } from "./units.js";

export const LANE = 18;
export const MAP_HEIGHT = 22;
export const HEADER = MAP_HEIGHT + 24;
// A thread with more lanes is squeezed into this height until it is opened.
const FULL_LANES = 12;
const THINNEST_LANE = 3;
const SHORTEST_NS = 20;

function rowsOfProcess(data, boxes, process) {
  const mine = (items) => items.filter((item) => item.process === process);
  const [steps, marks] = [mine(data.steps), mine(data.marks)];
  const { gaps } = data.processes[process];
  const threads = [...boxes.lanes]
    .filter(([thread]) => data.threads[thread][0] === process)
    .map(([thread, lanes]) => {
      const [, tid, , device] = data.threads[thread];
      const order = device ? 2 : tid === data.processes[process].main_tid ? 0 : 1;
      return { kind: "thread", title: threadName(data.threads[thread]), thread, lanes, order };
    })
    .sort((a, b) => a.order - b.order);
  const isNotable = (heap) => heap.peak.bytes * 1000 >= data.heaps[0].peak.bytes;
  const heaps = mine(data.heaps.filter(isNotable)).map((heap) => ({
    kind: "curve",
    title: `${heap.peak.device} tensors`,
    curve: heapCurve(data, heap),
    format: size,
    height: 56,
  }));
  const counters = mine(data.counters).map((counter) => ({
    kind: "curve",
    title: counter.name,
    curve: counterCurve(data, counter),
    format: counter.is_bytes ? size : (value) => `${Number(value.toPrecision(6))}`,
    height: 36,
  }));
  return [
    steps.length && { kind: "steps", title: "steps", steps, height: LANE + 6 },
    gaps.length && { kind: "gaps", title: "not recorded", gaps, height: LANE + 6 },
    ...threads,
    marks.length && { kind: "marks", title: "marks", marks, height: LANE + 6 },
    ...heaps,
    ...counters,
  ].filter(Boolean);
}

export class Scene {
  constructor(data) {
    this.boxes = new Boxes(data.timeline.tracks);
    // What a ring has kept may start days into the run.
    this.start = data.processes.reduce((ns, one) => Math.min(ns, one.start_ns), Infinity);
    this.end = data.processes.reduce(
      (ns, one) => Math.max(ns, one.end_ns),
      this.start + SHORTEST_NS,
    );
    for (let box = 0; box < this.boxes.count; box++) {
      this.start = Math.min(this.start, this.boxes.end(box));
      this.end = Math.max(this.end, this.boxes.end(box));
    }
    this.mainSteps = data.steps.filter((step) => step.process === data.summary.process);
    const numbers = new Set([data.summary.process, ...data.processes.keys()]);
    this.processes = [...numbers]
      .map((process) => {
        const { host, pid } = data.processes[process];
        const detail = [host, pid != null && `pid ${pid}`].filter(Boolean).join(" · ");
        const rows = rowsOfProcess(data, this.boxes, process);
        return {
          kind: "process",
          process,
          title: processName(data, process),
          detail,
          rows,
          isOpen: true,
          height: 26,
        };
      })
      .filter((group) => group.rows.length);
    Object.assign(this, {
      from: this.start,
      to: this.end,
      scroll: 0,
      gutter: 0,
      width: 1,
      links: [],
    });
    this.layOut();
  }

  layOut() {
    this.rows = this.processes.flatMap((group) => [group, ...(group.isOpen ? group.rows : [])]);
    this.rowOfThread = new Map();
    this.height = 0;
    for (const row of this.rows) {
      if (row.kind === "thread") {
        const room = (row.isOpen ? row.lanes.length : FULL_LANES) * LANE;
        row.laneHeight = clamp(Math.floor(room / row.lanes.length), THINNEST_LANE, LANE);
        row.shown = Math.min(row.lanes.length, Math.floor(room / row.laneHeight));
        row.canOpen = row.lanes.length > FULL_LANES;
        row.height = row.shown * row.laneHeight + 6;
        this.rowOfThread.set(row.thread, row);
      }
      row.y = this.height;
      this.height += row.height;
    }
  }

  /** Opens whatever hides a box. */
  uncover(box) {
    const thread = this.boxes.thread[box];
    const isItsRow = (row) => row.thread === thread;
    const group = this.processes.find(({ rows }) => rows.some(isItsRow));
    group.isOpen = true;
    const row = group.rows.find(isItsRow);
    row.isOpen ||= this.boxes.lane[box] >= row.shown;
    this.layOut();
  }

  /** A box's top among the rows, and its height. A hidden one is at what hides it. */
  placeOf(box) {
    const row = this.rowOfThread.get(this.boxes.thread[box]);
    if (!row)
      return {
        y: this.processes.find(({ rows }) =>
          rows.some((one) => one.thread === this.boxes.thread[box]),
        ).y,
        height: LANE,
      };
    return {
      y: row.y + 3 + Math.min(this.boxes.lane[box], row.shown - 1) * row.laneHeight,
      height: row.laneHeight - 1,
    };
  }

  /** Pixels for each nanosecond. */
  get scale() {
    return (this.width - this.gutter) / (this.to - this.from);
  }

  xOf(ns) {
    return this.gutter + (ns - this.from) * this.scale;
  }

  timeAt(x) {
    return this.from + (x - this.gutter) / this.scale;
  }

  /** On the strip of the whole run. */
  mapTimeAt(x) {
    return this.start + ((x - this.gutter) / (this.width - this.gutter)) * (this.end - this.start);
  }

  show(from, to) {
    const margin = (this.end - this.start) / 100;
    const [first, last] = [this.start - margin, this.end + margin];
    const length = clamp(to - from, SHORTEST_NS, last - first);
    this.from = clamp((from + to - length) / 2, first, last - length);
    this.to = this.from + length;
  }

  /** With `margin` times the stretch's length on either side. */
  frame(from, to, margin) {
    this.show(from - (to - from) * margin, to + (to - from) * margin);
  }

  pan(pixels) {
    this.show(this.from + pixels / this.scale, this.to + pixels / this.scale);
  }

  /** Keeps the time at `x` where it is. A factor below 1 zooms in. */
  zoom(factor, x = (this.gutter + this.width) / 2) {
    const [ns, limited] = [this.timeAt(x), Math.max(factor, SHORTEST_NS / (this.to - this.from))];
    this.show(ns - (ns - this.from) * limited, ns + (this.to - ns) * limited);
  }

  /** The row at a point of the canvas, and the box there. */
  at(x, y) {
    const down = y - HEADER + this.scroll;
    const row = y < HEADER ? undefined : this.rows.find((one) => down < one.y + one.height);
    if (row?.kind !== "thread" || x < this.gutter) return { row };
    const lane =
      row.lanes[Math.min(Math.floor((down - row.y - 3) / row.laneHeight), row.shown - 1)];
    return { row, box: this.boxes.near(lane, this.timeAt(x), 3 / this.scale) };
  }
}
