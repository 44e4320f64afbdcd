document.addEventListener("input", ({ target }) => {
  target.closest(".slider").style.setProperty("--at", `${target.value}%`);
});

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
      return { row, text, value: Number(text.replace("inf", "Infinity")) };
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
