// Sorts and filters a cohort's index. The state is in the URL's fragment, so that Back and a bookmark restore it.

function startIndex() {
  const form = selectOne("form", HTMLFormElement), main = selectOne("main", HTMLElement);
  const search = selectOne("[name=search]", HTMLInputElement), sort = selectOne("[name=sort]", HTMLSelectElement);
  const [reverse, outliers] = selectAll("[type=checkbox]", HTMLInputElement), statuses = selectAll("[name=status]", HTMLInputElement);
  const cases = selectAll(".case", HTMLElement).map((row) => ({
    row,
    id: selectOne("h2 > :last-child", HTMLElement, row).textContent,
    links: selectAll("a", HTMLAnchorElement, row),
    outlier: row.querySelector(".outlier span")?.textContent,
  }));
  let order = " false"; // That of the file.

  /** Cases without the selected score come last. */
  function sortCases() {
    const direction = reverse.checked ? -1 : 1;
    if (!sort.value) return reverse.checked ? cases.toReversed() : cases;
    const { compare } = new Intl.Collator("en", { numeric: true });
    if (sort.value === "id") return cases.toSorted((a, b) => direction * compare(a.id, b.id));
    const sign = direction * Number(sort.selectedOptions[0].dataset.sign);
    const keys = new Map(cases.map((item) => [item, sign * Number(item.row.querySelector(`[data-${sort.value}]`)?.getAttribute(`data-${sort.value}`) ?? NaN)]));
    /** @param {typeof cases[0]} item */
    const getKey = (item) => (Number.isNaN(keys.get(item)) ? Number.MAX_VALUE : keys.get(item) ?? 0);
    return cases.toSorted((a, b) => getKey(a) - getKey(b));
  }

  function applyForm() {
    const state = new URLSearchParams([...new FormData(form)].filter(([, value]) => value).map(([name, value]) => [name, `${value}`]));
    const status = state.get("status"), query = search.value.trim().normalize().toLowerCase(), sorted = sortCases();
    for (const { row, id, outlier } of cases) {
      const isSelected = (!status || row.classList.contains(status)) && (outlier || !outliers.checked);
      row.hidden = !(isSelected && id.normalize().toLowerCase().includes(query));
    }
    if (order !== (order = `${sort.value} ${reverse.checked}`)) for (const { row } of sorted) main.append(row);
    const shown = sorted.filter(({ row }) => !row.hidden), linked = shown.filter(({ links }) => links.length);
    linked.forEach(({ id, outlier, links }, index) => {
      const parameters = new URLSearchParams({ case: id, index: `${state}` });
      if (outlier) parameters.set("outlier", outlier);
      if (linked[index + 1]) parameters.set("next", linked[index + 1].id);
      for (const link of links) link.hash = `${parameters}`;
    });
    selectOne("#count", HTMLElement).textContent = `${shown.length} of ${cases.length} shown`;
    history.replaceState(null, "", `#${state}`);
  }

  function restoreForm() {
    const state = getFragmentParameters();
    search.value = state.get("search") ?? "";
    sort.selectedIndex = Math.max([...sort.options].findIndex(({ value }) => value === state.get("sort")), 0);
    for (const checkbox of [reverse, outliers]) checkbox.checked = state.has(checkbox.name);
    (statuses.find(({ value }) => value === state.get("status")) ?? statuses[0]).checked = true;
    applyForm();
    const link = cases.find(({ id }) => id === state.get("open"))?.links[0];
    if (link) location.replace(link.href);
  }

  form.addEventListener("input", applyForm);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("hashchange", restoreForm);
  addEventListener("beforeprint", () => selectAll(".case:not([hidden]) img", HTMLImageElement).forEach((image) => (image.loading = "eager")));
  restoreForm();
}
