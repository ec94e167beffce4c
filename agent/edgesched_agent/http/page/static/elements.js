// The parts that sections are made of. Strings only ever become text nodes, so users' text stays text.

import { number } from "./quantities.js";

const SVG = "http://www.w3.org/2000/svg";

const LONG = 24; // characters, from which a cell wraps

const isEmpty = (content) => content === null || content === undefined || content === false || content === "";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter((child) => !isEmpty(child)));
  return made;
}

export const dim = (text) => element("span", "dim", text);

export const tag = (text, tone = "") => element("span", `tag ${tone}`, text);

export const heading = (title, note) => element("h2", "", title, note && dim(note));

export function bar(share, text, tone = share >= 0.9 ? "bad" : share >= 0.7 ? "warn" : "") {
  const fill = element("span", `fill ${tone}`);
  fill.style.width = `${Math.min(1, Math.max(0, share)) * 100}%`;
  return element("span", "bar", element("span", "track", fill), text);
}

/** A line from 0 to the greatest value. */
export function sparkline(values) {
  if (values.length < 2) return null;
  const most = Math.max(...values) || 1;
  const points = values.map((value, index) => `${(100 * index) / (values.length - 1)},${19 - (17 * value) / most}`);
  const line = document.createElementNS(SVG, "polyline");
  line.setAttribute("points", points.join(" "));
  const chart = document.createElementNS(SVG, "svg");
  chart.setAttribute("viewBox", "0 0 100 20");
  chart.append(line);
  return chart;
}

/**
 * A column is [title, cell(item), className]. One with nothing in it is left out.
 * The filter is matched against the items' text, so that rows beyond `most` can be found too.
 */
export function table(items, columns, { filter, empty, isSearching, most = 100, isFaded = () => false }) {
  const found = filter ? items.filter((item) => textOf(item).toLowerCase().includes(filter)) : items;
  const unmatched = isSearching ? "Searching…" : "Nothing matches the filter.";
  if (!found.length) return [element("p", "dim", items.length ? unmatched : empty)];
  const shown = found.slice(0, most);
  const filled = columns
    .map(([title, cell, className]) => ({ title, className, cells: shown.map(cell) }))
    .filter(({ cells }) => !cells.flat().every(isEmpty));
  const rows = shown.map((item, index) => {
    const cells = filled.map(({ title, className, cells }) => {
      const cell = element("td", className, cells[index]);
      cell.classList.toggle("long", cell.textContent.length > LONG);
      cell.dataset.title = title; // a phone has no room for a row of titles
      return cell;
    });
    return element("tr", isFaded(item) ? "faded" : "", cells);
  });
  const titles = element("tr", "", filled.map(({ title, className }) => element("th", className, title)));
  const hidden = found.length - shown.length;
  return [
    element("table", "", element("thead", "", titles), element("tbody", "", rows)),
    hidden > 0 && element("p", "dim", `And ${number(hidden)} more, which the filter finds.`),
  ];
}

function textOf(value) {
  if (typeof value === "string") return value;
  if (value === null || typeof value !== "object") return "";
  const labels = Object.entries(value.labels ?? {}).map((pair) => pair.join("="));
  return [...Object.values(value).map(textOf), ...labels].join("\n");
}
