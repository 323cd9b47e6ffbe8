// Enough of Python's syntax to colour it.

import { el } from "./dom.js";

const KEYWORDS =
  "False None True and as assert async await break class continue def del elif else except " +
  "finally for from global if import in is lambda nonlocal not or pass raise return try while " +
  "with yield";
const TOKEN = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>"""[\s\S]*?"""|'''[\s\S]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/,
    new RegExp(`(?<keyword>\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b)`),
    /(?<defined>(?<=\b(?:def|class) )\w+)/,
    /(?<number>\b\d[\d_.]*(?:e-?\d+)?\b)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** For each line, its pieces. */
export function highlighted(source) {
  const lines = [[]];
  function add(text, kind) {
    text.split(/\r?\n/).forEach((piece, index) => {
      if (index) lines.push([]);
      if (piece) lines.at(-1).push(kind ? el(`span.${kind}`, piece) : piece);
    });
  }
  let done = 0;
  for (const token of source.matchAll(TOKEN)) {
    add(source.slice(done, token.index));
    add(
      token[0],
      Object.keys(token.groups).find((kind) => token.groups[kind]),
    );
    done = token.index + token[0].length;
  }
  add(source.slice(done).trimEnd());
  return lines;
}
