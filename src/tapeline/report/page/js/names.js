// What things are called, and the links to them.

import { el, printable } from "./dom.js";
import { link } from "./state.js";
import { plural } from "./units.js";

export const PARTS = ["data", "forward", "backward", "optimizer", "comm", "other"];

export function baseName(file) {
  return file.slice(file.search(/[^/\\]*$/));
}

export function place(file, line) {
  return file ? `${baseName(file)}:${line}` : "";
}

/** Plain text where the page does not have the file. */
export function lineLink(data, file, line) {
  const isKnown = data.files.some((one) => one.file === file);
  return isKnown
    ? link({ view: "source", file, line }, place(file, line))
    : file && el("span", place(file, line));
}

export function quotedLine(data, { file, line, source }) {
  return [lineLink(data, file, line), el("code.dim", source?.trim())];
}

/** A bare "0" names nothing. */
export function moduleName(model, path) {
  return /^\d/.test(path) ? `${model}.${path}` : path || model;
}

export function moduleLink(model, module) {
  return link({ view: "layers", model, module }, moduleName(model, module));
}

/** Without what most of torch's wrappers and kernels have in common. */
export function shortName(name) {
  return name
    .replace("autograd::engine::evaluate_function: ", "evaluate ")
    .replace(/^(enumerate\(DataLoader\))#.*/, "$1")
    .replace(/^void |at::native::|\(anonymous namespace\)::/g, "");
}

/** For a box, where every letter counts. */
export function briefName(name) {
  return shortName(name).replace(/^(aten::|evaluate )/, "");
}

export const coloured = ([text, style]) => (style ? el(`span.${style}`, text) : text);

/** The coloured text of a line, without its indent, if the page has it. */
export function sourceLine(data, file, line) {
  const excerpts = data.files.find((one) => one.file === file)?.excerpts ?? [];
  const [first, lines] = excerpts.findLast(([start]) => start <= line) ?? [];
  const pieces = lines?.[line - first]?.map((piece) => [...piece]);
  while (pieces?.length && !pieces[0][0].trim()) pieces.shift();
  if (!pieces?.length) return undefined;
  pieces[0][0] = pieces[0][0].trimStart();
  return pieces.map(coloured);
}

export function spansLink(name) {
  const found = link({ view: "timeline", name }, shortName(name));
  found.title = printable(name);
  return found;
}

export function stepLink(step, text) {
  return link(
    { view: "timeline", t: `${step.start_ns}:${step.end_ns}`, process: step.process },
    text,
  );
}

export function shapeText(shape) {
  if (!Array.isArray(shape)) return String(shape ?? "");
  return Array.isArray(shape[0]) ? `(${shape.map(shapeText).join(", ")})` : shape.join("×");
}

export function processName(data, number) {
  const { name, rank } = data.processes[number];
  return `${rank == null ? "" : `rank ${rank} · `}${name || `process ${number}`}`;
}

/** As in "ranks 1, 2, …". */
export function listed(noun, numbers) {
  const name = numbers.length > 1 ? plural(2, noun).slice(2) : noun;
  return numbers.length
    ? `${name} ${numbers.slice(0, 8).join(", ")}${numbers.length > 8 ? ", …" : ""}`
    : "";
}

export function threadName([, tid, name, device, stream]) {
  if (device) return stream == null ? device : `${device} stream ${stream}`;
  return name || `thread ${tid ?? ""}`;
}
