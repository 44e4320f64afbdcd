const byName = new Intl.Collator(undefined, { numeric: true }).compare;

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const column = heading.cellIndex;
    const isName = column === 0;
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

    const rows = Array.from(table.tBodies[0].rows, (row) => {
      const text = row.cells[column].textContent.trim();
      return { row, text, value: parseFloat(text.replace("inf", "Infinity")) };
    });
    // Images without a score stay at the end in either direction.
    const byValue = (a, b) => isNaN(a.value) - isNaN(b.value) || sign * (a.value - b.value) || 0;
    rows.sort(isName ? (a, b) => sign * byName(a.text, b.text) : byValue);
    const body = document.createElement("tbody");
    const old = table.tBodies[0];
    old.replaceChildren();
    for (const { row } of rows) body.append(row);
    old.replaceWith(body);
  });
}

// A table that is wider than the screen says so, and fades out where more follows.
for (const scroll of document.querySelectorAll(".scroll")) {
  const mark = () => {
    const hidden = scroll.scrollWidth - scroll.clientWidth;
    scroll.parentNode.classList.toggle("wide", hidden > 1);
    scroll.parentNode.classList.toggle("more", hidden - scroll.scrollLeft > 1);
    scroll.style.scrollPaddingLeft = `${scroll.querySelector("th").offsetWidth}px`;
  };
  scroll.addEventListener("scroll", mark);
  new ResizeObserver(mark).observe(scroll);
}

// Paper does not scroll, so a table is printed in parts, each with the names of its rows.
const PAPER_WIDTH = 660;

function partOf(table, keeps) {
  const part = table.cloneNode(true);
  for (const row of part.rows) {
    let column = 0;
    for (const cell of [...row.cells]) {
      const kept = Array.from({ length: cell.colSpan }, () => column++).filter(keeps).length;
      if (kept) cell.colSpan = kept;
      else cell.remove();
    }
  }
  return part;
}

addEventListener("beforeprint", () => {
  for (const table of document.querySelectorAll(".scroll table")) {
    const paper = Object.assign(document.createElement("div"), { className: "paper measured" });
    paper.append(table.cloneNode(true));
    table.parentNode.after(paper);
    const widths = Array.from(paper.querySelector(".columns").cells, (cell) => cell.offsetWidth);
    const labels = Number(table.dataset.labels);
    const room = widths.slice(0, labels).reduce((left, width) => left - width, PAPER_WIDTH);
    const parts = [];
    for (let start = labels, end = start; start < widths.length; start = end) {
      let used = widths[end++];
      while (used + widths[end] <= room) used += widths[end++];
      parts.push(partOf(table, (column) => column < labels || (start <= column && column < end)));
    }
    paper.className = "paper";
    paper.replaceChildren(...parts);
    table.parentNode.classList.add("copied");
  }
});

addEventListener("afterprint", () => {
  for (const paper of document.querySelectorAll(".paper")) paper.remove();
  for (const scroll of document.querySelectorAll(".copied")) scroll.classList.remove("copied");
});
