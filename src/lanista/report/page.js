// Draws the figures, and sorts, filters and pages the trials. Users' text goes only into textContent.
"use strict";

for (const place of document.querySelectorAll(".figure")) {
  const { data, layout } = JSON.parse(place.firstChild.textContent);
  Plotly.newPlot(place, data, layout, { responsive: true, displayModeBar: false });
}

function add(parent, name, text = "") {
  const child = parent.appendChild(document.createElement(name));
  child.textContent = text;
  return child;
}

// A cell is null, a number, text, or a pair of a headline and its details.
function fill(td, cell) {
  if (Array.isArray(cell)) {
    const details = add(td, "details");
    add(details, "summary", cell[0]);
    add(details, "pre", cell[1]);
  } else if (cell !== null) {
    td.title = cell;
    td.textContent = typeof cell === "number" ? brief(cell) : cell;
  }
}

function brief(number) {
  if (Number.isSafeInteger(number)) return number;
  const rounded = Number(number.toPrecision(4)), size = Math.abs(rounded);
  return size < 1e-4 || size >= 1e6 ? rounded.toExponential() : rounded;
}

// Numbers come first and empty cells last, in either direction.
function compare(a, b, sign) {
  const kind = (cell) => (cell === null ? 2 : typeof cell === "number" ? 0 : 1);
  return kind(a) - kind(b) || sign * (a < b ? -1 : a > b ? 1 : 0);
}

function showTrials(place) {
  const { groups, headings, rows } = JSON.parse(place.firstChild.textContent), size = 20, nav = add(place, "nav");
  const filter = Object.assign(add(nav, "input"), { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const count = add(nav, "span"), back = add(nav, "button", "Previous"), next = add(nav, "button", "Next");
  const table = add(Object.assign(add(place, "div"), { style: "overflow-x: auto" }), "table");
  const top = add(table, "thead"), over = add(top, "tr"), head = add(top, "tr"), body = add(table, "tbody");
  for (const [text, colSpan] of groups) Object.assign(add(over, "th", text), { colSpan, className: "group" });
  let shown = rows, first = 0;

  function turnTo(start) {
    const end = Math.min((first = start) + size, shown.length);
    body.replaceChildren();
    for (const row of shown.slice(first, end)) {
      const line = Object.assign(add(body, "tr"), { className: row[headings.indexOf("state")] });
      for (const cell of row) fill(add(line, "td"), cell);
    }
    count.textContent = `${Math.min(first + 1, end)} to ${end} of ${shown.length}`;
    back.disabled = first === 0;
    next.disabled = end === shown.length;
  }

  filter.oninput = () => {
    const wanted = filter.value.toLowerCase();
    shown = wanted ? rows.filter((row) => row.join(" ").toLowerCase().includes(wanted)) : rows;
    turnTo(0);
  };
  back.onclick = () => turnTo(first - size);
  next.onclick = () => turnTo(first + size);
  headings.forEach((heading, column) => {
    const th = add(head, "th");
    add(th, "button", heading).onclick = () => {
      const sign = th.ariaSort === "ascending" ? -1 : 1;
      for (const other of head.children) other.ariaSort = null;
      th.ariaSort = sign > 0 ? "ascending" : "descending";
      rows.sort((a, b) => compare(a[column], b[column], sign));
      filter.oninput();
    };
  });
  turnTo(0);
}

document.querySelectorAll("#trials").forEach(showTrials);
