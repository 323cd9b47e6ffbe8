// The timeline's boxes, by lane, and what can be asked of them. A box is an index into columns.

import { bisect } from "./dom.js";
import { briefName, moduleName, place } from "./names.js";

const PHASES = [null, "data", "forward", "backward", "optimizer"];
const KIND_COLORS = { user: "frame", python: "python", gc: "library", compile: "library" };
const COMMUNICATION = /^(c10d::|_c10d_functional::|gloo:|mpi:)|[nr]ccl/i;
const MOST_LINKS = 200;

function colorOf(kind, name, phase) {
  if (COMMUNICATION.test(name)) return "comm";
  // The ranges around a loader and an optimizer are what make those phases.
  if (kind === "user" && (phase === "data" || phase === "optimizer")) return phase;
  return KIND_COLORS[kind] ?? phase ?? "other";
}

/** An opacity for each name, so that neighbours of one colour can be told apart. */
function toneOf(name) {
  return [1, 0.9, 0.8][(name.length + name.charCodeAt(name.length >> 1) || 0) % 3];
}

export class Boxes {
  constructor({ boxes, looks, links, labels, frames }) {
    Object.assign(this, boxes, { links, frames });
    this.count = this.id.length;
    this.looks = Array.from(looks.label, (label, index) => {
      const [kind, name, shapes, dtypes, args, flops] = labels[label];
      const phase = PHASES[looks.phase[index]];
      const [site, stack] = [looks.site[index], looks.stack[index]];
      const [, , , , own, model, module] = frames[site] ?? [];
      const [, file, , line] = frames[own] ?? [];
      const color = colorOf(kind, name, phase);
      const look = {
        kind,
        name,
        shapes,
        dtypes,
        args,
        phase,
        site,
        stack,
        model,
        module,
        file,
        line,
        color,
      };
      look.title = briefName(name);
      look.longTitle = module && kind === "op" ? `${look.title} · ${module}` : look.title;
      look.tone = toneOf(name);
      look.flops = looks.bears_flops[index] ? flops : null;
      look.finished = looks.finished[index];
      return look;
    });
    this.lanes = this.lanesOf(this.id.keys());
  }

  lookOf(box) {
    return this.looks[this.look[box]];
  }

  end(box) {
    return this.start_ns[box] + this.dur_ns[box];
  }

  /** For each thread, its lanes. A lane has its boxes in order, and the time covered before each. */
  lanesOf(boxes) {
    const threads = new Map();
    for (const box of boxes) {
      if (!threads.has(this.thread[box])) threads.set(this.thread[box], []);
      const lanes = threads.get(this.thread[box]);
      lanes[this.lane[box]] ??= { boxes: [], covered: [0] };
      const lane = lanes[this.lane[box]];
      lane.boxes.push(box);
      lane.covered.push(lane.covered.at(-1) + this.dur_ns[box]);
    }
    return threads;
  }

  /** The position in a lane of the first box that starts at `ns` or later. */
  firstFrom({ boxes }, ns, low = 0) {
    return bisect(low, boxes.length, (position) => this.start_ns[boxes[position]] >= ns);
  }

  /** The box that is nearest to a time, if it is within `slack`. */
  near(lane, ns, slack) {
    const position = lane ? this.firstFrom(lane, ns) : 0;
    const distance = (box) => Math.max(this.start_ns[box] - ns, ns - this.end(box), 0);
    const close = [lane?.boxes[position - 1], lane?.boxes[position]].filter(
      (box) => distance(box) <= slack,
    );
    return close.sort((a, b) => distance(a) - distance(b))[0];
  }

  withId(id) {
    const box = bisect(0, this.count, (index) => this.id[index] >= id);
    return this.id[box] === id ? box : undefined;
  }

  /** The box `along` places further in its lane, or the nearest one `down` lanes lower. */
  neighbour(box, along, down) {
    const lane = this.lanes.get(this.thread[box])[this.lane[box] + down];
    if (!lane) return undefined;
    const position = bisect(0, lane.boxes.length, (index) => lane.boxes[index] >= box);
    const found = lane.boxes[position + (down < 0 ? -1 : along)];
    const overlaps = this.start_ns[found] <= this.end(box) && this.end(found) >= this.start_ns[box];
    return along || overlaps ? found : undefined;
  }

  /** The links from and to a box and the boxes inside it. */
  linksOf(box) {
    const isAfter = (other) =>
      this.thread[other] !== this.thread[box] || this.start_ns[other] >= this.end(box);
    const last = bisect(box + 1, this.count, isAfter);
    const isInside = (other) => other >= box && other < last;
    const { source, target, kind, kinds } = this.links;
    const found = [];
    for (let row = 0; row < source.length && found.length < MOST_LINKS; row++) {
      const isOutgoing = isInside(source[row]);
      if (isOutgoing === isInside(target[row])) continue;
      const other = isOutgoing ? target[row] : source[row];
      found.push({
        source: source[row],
        target: target[row],
        kind: kinds[kind[row]],
        isOutgoing,
        other,
      });
    }
    return found;
  }

  /** Innermost first. */
  framesOf(stack) {
    const found = [];
    for (let index = stack; index; index = this.frames[index][0]) {
      const [, file, name, line, own] = this.frames[index];
      found.push({ file, name, line, isOwn: own === index });
    }
    return found;
  }

  /** The spans that pass every part of a filter, in order of time. */
  matching({ q, name, kind, file, line, model, module }) {
    const words = (q ?? "").toLowerCase().split(/\s+/);
    // The flame graph knows `ProfilerStep#3`, and the engine's wrapper of a node, by a part.
    const isFamily = !this.looks.some((look) => look.name === name);
    // A caller has a lower number than its callee, and so is known by then.
    const passes = new Set();
    for (const [index, frame] of file ? Object.entries(this.frames) : []) {
      if (passes.has(frame[0]) || (frame[1] === file && `${frame[3]}` === line))
        passes.add(Number(index));
    }
    const isMatch = this.looks.map((look) => {
      const text = `${look.name} ${look.model ? moduleName(look.model, look.module) : ""} ${place(look.file, look.line)}`;
      return (
        words.every((word) => text.toLowerCase().includes(word)) &&
        (!name || look.name === name || (isFamily && look.name.split(/#|: /).includes(name))) &&
        (!kind || look.kind === kind) &&
        (!file || passes.has(look.site) || passes.has(look.stack)) &&
        (!model ||
          (look.model === model && (!module || `${look.module}.`.startsWith(`${module}.`))))
      );
    });
    const found = [];
    for (let box = 0; box < this.count; box++)
      if (isMatch[this.look[box]] && !this.merged[box]) found.push(box);
    return found.sort((a, b) => this.start_ns[a] - this.start_ns[b] || a - b);
  }
}
