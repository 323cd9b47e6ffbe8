// A table that leaves out empty columns, and can be sorted and filtered.

import { el, fill } from "./dom.js";
import { count, duration, share } from "./units.js";
import { bar } from "./widgets.js";

const PAGE_ROWS = 200;
const NAME_ORDER = new Intl.Collator("en", { numeric: true });

// A column has a `title`, a `value` to sort by, and a `cell` to show.

export function number(title, key, format = duration) {
  const value = typeof key === "function" ? key : (row) => row[key];
  return { title, value, cell: (row) => (value(row) ? format(value(row)) : "") };
}

export function text(title, value, cell = value, style = "name") {
  return { title, value, cell, style: `text.${style}` };
}

/** A row's share of `whole`, with a bar of its `parts` that is full at `longest`. */
export function portion(value, whole, parts, longest = whole) {
  const cell = (row) => el("span", share(value(row), whole), bar(parts(row), longest));
  return { title: whole ? "share" : "", value, cell, style: "portion" };
}

function cellOf(tag, column, ...rest) {
  return el(column.style ? `${tag}.${column.style}` : tag, ...rest);
}

export function usedColumns(rows, columns) {
  return columns.filter((column) => column && rows.some((row) => column.value(row)));
}

export function tableRow(row, columns) {
  const cells = columns.map((column) => cellOf("td", column, column.cell(row)));
  return el("tr", cells);
}

export function tableOf(columns, body, heading = (column) => column.title) {
  const titles = columns.map((column) => cellOf("th", column, { scope: "col" }, heading(column)));
  return el("div.scrolls", el("table", el("thead", el("tr", titles)), body));
}

export function table(rows, allColumns) {
  const columns = usedColumns(rows, allColumns);
  const lines = rows.map((row) => tableRow(row, columns));
  return tableOf(columns, el("tbody", lines));
}

function sorted(rows, column, isRising) {
  if (!column) return rows;
  const order = (a, b) =>
    column.style?.startsWith("text") ? NAME_ORDER.compare(a ?? "", b ?? "") : a - b;
  return rows.toSorted((a, b) => order(column.value(a), column.value(b)) * (isRising ? 1 : -1));
}

/** `sort` is a column's title, after "-" for largest first. Returns the table, and its filter. */
export function sortableTable(rows, allColumns, firstSort, onSort = () => {}) {
  const columns = usedColumns(rows, allColumns);
  const texts = columns.filter((column) => column.style?.startsWith("text"));
  const [body, footer] = [el("tbody"), el("p.more.dim", { role: "status" })];
  let [sort, words, limit] = [firstSort ?? "", [], PAGE_ROWS];

  function sortBy(column) {
    const [first, second] = texts.includes(column) ? ["", "-"] : ["-", ""];
    sort = (sort === first + column.title ? second : first) + column.title;
    onSort(sort);
    draw();
  }

  function showMore() {
    limit += 5 * PAGE_ROWS;
    draw();
  }

  function matches(row) {
    const all = texts.map((column) => column.value(row) ?? "").join(" ");
    return words.every((word) => all.toLowerCase().includes(word));
  }

  const heading = (column) =>
    column.title && el("button", { onclick: () => sortBy(column) }, column.title);
  const node = el("div", tableOf(columns, body, heading), footer);

  function draw() {
    const [isRising, title] = [!sort.startsWith("-"), sort.replace(/^-/, "")];
    const index = columns.findIndex((column) => title && column.title === title);
    node.querySelectorAll("th").forEach((cell, position) => {
      const order = isRising ? "ascending" : "descending";
      cell.setAttribute("aria-sort", position === index ? order : "none");
    });
    const found = sorted(rows.filter(matches), columns[index], isRising);
    const lines = found.slice(0, limit).map((row) => tableRow(row, columns));
    fill(body, lines);
    const more = el("button", { onclick: showMore }, `${count(found.length - limit)} more`);
    fill(footer, found.length ? found.length > limit && more : "No row matches.");
  }

  draw();
  return {
    node,
    filter(query) {
      words = query.toLowerCase().split(/\s+/);
      draw();
    },
  };
}
