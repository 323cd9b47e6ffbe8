// Quantities, written exactly as `units.py` writes them.

/** Python rounds a tie to the even digit, and toFixed away from zero. */
function fixed(value, digits) {
  const isTie = Math.abs((value * 2 ** (digits + 1)) % 2) === 1;
  const scale = 10 ** digits;
  const rounded = isTie ? (2 * Math.round((value * scale) / 2)) / scale : value;
  return rounded.toFixed(digits).replace(/\B(?=(\d{3})+$)/g, ",");
}

function scaled(amount, step, units) {
  if (amount == null) return "";
  let [value, index] = [amount, 0];
  for (; Math.abs(value) >= 999.5 && index < units.length - 1; index++) value /= step;
  const digits = Math.abs(value) >= 99.95 || !index ? 0 : Math.abs(value) >= 9.995 ? 1 : 2;
  return `${fixed(value, digits)} ${units[index]}`;
}

export function duration(ns) {
  return scaled(ns, 1000, ["ns", "µs", "ms", "s"]);
}

export function size(bytes) {
  return scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

export function flops(amount) {
  return scaled(amount, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
}

export function rate(perSecond) {
  return perSecond == null ? "" : `${flops(perSecond)}/s`;
}

/** A format that also shows a plus sign. */
export function signed(format) {
  return (value) => (value > 0 ? "+" : "") + format(value);
}

export function count(number) {
  return number == null ? "" : fixed(number, 0);
}

export function share(part, whole) {
  return whole && part != null ? `${fixed((part / whole) * 100, 0)}%` : "";
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
}

/** A time on an axis, with the digits that tell it from one `step` further. */
export function moment(ns, step) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(Math.abs(ns), step, 1)) / 3));
  const digits = Math.max(0, 3 * power - Math.floor(Math.log10(Math.max(step, 1))));
  return `${(ns / 1000 ** power).toFixed(digits)} ${["ns", "µs", "ms", "s"][power]}`;
}
