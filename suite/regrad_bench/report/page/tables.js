// Sorting and filtering. It only moves and hides rows, so no text of a run is ever parsed as HTML.
"use strict";

// A list that compares item by item. Numbers inside words count as numbers: keep=0.05 < keep=0.1.
function sortKey(cell) {
  const text = cell.textContent;
  if (cell.classList.contains("missing")) return null;
  if (cell.classList.contains("number")) return [parseFloat(text.replaceAll(",", ""))];
  const parts = text.toLowerCase().split(/(\d+(?:\.\d+)?(?:e[-+]\d+)?)/);
  return parts.map((part, index) => (index % 2 ? Number(part) : part));
}

function compareKeys(a, b) {
  for (let index = 0; index < Math.min(a.length, b.length); index++) {
    if (a[index] !== b[index]) return a[index] < b[index] ? -1 : 1;
  }
  return a.length - b.length;
}

// Ascending, then descending, then the run's own order again. Missing values always come last.
function sortBy(header, body, rows) {
  const order = { null: "ascending", ascending: "descending" }[header.getAttribute("aria-sort")];
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  const keyed = rows.map((row) => ({ row, key: sortKey(row.cells[header.cellIndex]) }));
  if (order) {
    header.setAttribute("aria-sort", order);
    const sign = order === "ascending" ? 1 : -1;
    keyed.sort((a, b) => (a.key && b.key ? sign * compareKeys(a.key, b.key) : !a.key - !b.key));
  }
  body.replaceChildren();
  for (const { row } of keyed) body.append(row);
}

// A row stays if it has every word, and none of those that start with a minus.
function filter(query, rows, count) {
  const words = query.toLowerCase().split(/\s+/).filter((word) => word && word !== "-");
  for (const row of rows) {
    const text = Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();
    const fits = (word) => (word[0] === "-" ? !text.includes(word.slice(1)) : text.includes(word));
    row.hidden = !words.every(fits);
  }
  const shown = rows.filter((row) => !row.hidden).length;
  count.value = words.length ? `${shown} of ${rows.length} rows` : "";
}

for (const section of document.querySelectorAll("section.table")) {
  const body = section.querySelector("tbody");
  const rows = Array.from(body.rows);
  for (const header of section.querySelectorAll("th")) {
    header.addEventListener("click", () => sortBy(header, body, rows));
  }
  const input = section.querySelector("input");
  input.addEventListener("input", () => filter(input.value, rows, section.querySelector("output")));
  input.hidden = false;
}
