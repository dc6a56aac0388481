const body = document.querySelector("#cells tbody");
const headings = [...document.querySelectorAll("#cells th")];
headings.forEach((heading, column) => {
  const numeric = heading.classList.contains("number");
  const valueOf = (row) => (numeric ? row.cells[column].dataset.order : row.cells[column].textContent);
  const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows];
    const filled = rows.filter(valueOf).sort((a, b) => sign * compare(valueOf(a), valueOf(b)));
    // What was not measured stays last, whichever way the column is sorted.
    for (const row of [...filled, ...rows.filter((row) => !valueOf(row))]) body.append(row);
  });
});
