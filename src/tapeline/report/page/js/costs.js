// Which time a ranking goes by. With device work it is the device's, as in the terminal.

import { number, portion } from "./table.js";

export function isOnDevice(rows) {
  return rows.some((row) => row.device_ns);
}

/** The colours and amounts of a row's bar, which is `key` long. */
function partsOf(row, key) {
  if (!("forward_ns" in row)) return [["plain", row[key]]];
  const prefix = key === "device_ns" ? "device_" : "";
  const [forward, backward] = [row[`${prefix}forward_ns`], row[`${prefix}backward_ns`]];
  return [
    ["forward", forward],
    ["backward", backward],
    ["other", row[key] - forward - backward],
  ];
}

/** What ranks the rows, and its share of `whole` with a bar. */
export function leadingColumns(title, key, rows, whole, format) {
  const longest = rows.reduce((most, row) => Math.max(most, row[key]), 0);
  return [
    number(title, key, format),
    portion(
      (row) => row[key],
      whole,
      (row) => partsOf(row, key),
      longest,
    ),
  ];
}

export function passColumns(onDevice) {
  return ["forward", "backward"].map((pass) =>
    number(pass, `${onDevice ? "device_" : ""}${pass}_ns`),
  );
}
