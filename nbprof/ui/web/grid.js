// The tree grid. Rows have a fixed height, and only those near the viewport are in the DOM.

import { fill, h, watch } from "./dom.js";
import { formatCount } from "./format.js";
import { pressKey } from "./keyboard.js";
import { INDENT, rowCells, SPREAD_COLUMN } from "./row.js";

const ROW_HEIGHT = 22;
const VISIBLE_LINES = 22;
// A table of ordinary size is all in the DOM, where the browser's own search can find it.
const ALWAYS_DRAWN = 120;
const OVERSCAN = 4;
const WIDTHS = {
  name: 160,
  narrowName: 88,
  bar: 104,
  type: 96,
  spread: 122,
  interval: 136,
  calls: 54,
  percent: 68,
  signed: 84,
  other: 76,
};
// About the width of a digit or a letter.
const CHARACTER = 8;
// Other columns give way to long names, until those have this share of the width.
const NAME_SHARE = 0.4;

const largestOf = (values = []) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
const uniqueId = () => `nbprof-${Math.random().toString(36).slice(2)}`;

export class Grid {
  #store;
  #id = uniqueId();
  #head = h("div", { role: "row", class: "row head", "aria-rowindex": 1 });
  #body = h("div", { role: "rowgroup", class: "body" });
  #columns = [];
  #whole = 1;
  #squeeze = 1;
  #longestName;
  #mostCalls;
  #width = 0;
  /** Kept here because reading it from the element forces a layout. */
  #scrollTop = 0;
  /** Row elements in the DOM, by line. */
  #drawn = new Map();
  #observer = new ResizeObserver(() => this.#resized());

  /** @param {Store} store */
  constructor(store) {
    this.#store = store;
    this.element = h(
      "div",
      {
        role: "treegrid",
        class: "grid",
        tabindex: 0,
        "aria-label": "Profile",
        style: `--nbprof-row:${ROW_HEIGHT}px;--nbprof-tallest:${(VISIBLE_LINES + 1.5) * ROW_HEIGHT}px`,
        onscroll: () => this.#scrolled(),
        onkeydown: (event) => this.#key(event),
      },
      h("div", { role: "rowgroup", class: "sticky" }, this.#head),
      this.#body,
    );
    const { nodes, depths, frame, classFrame } = store.table;
    this.#longestName = largestOf(nodes.map((node, row) => this.#nameWidth(node, depths[row])));
    this.#mostCalls = Math.max(largestOf(frame.columns.calls), largestOf(classFrame.columns.calls));
    this.#body.addEventListener("click", (event) => this.#click(event));
    this.#observer.observe(this.element);
    watch(
      store,
      () => [store.query, store.sort?.key, store.sort?.descending, store.byClass],
      () => this.#scrollTop && this.#scrollTo(0),
    );
    watch(
      store,
      () => [store.lines, store.choices],
      () => this.#layOut(),
    );
    watch(
      store,
      () => [store.selection],
      () => this.#markSelection(),
    );
    watch(
      store,
      () => [store.reveals],
      () => this.#reveal(),
    );
  }

  destroy() {
    this.#observer.disconnect();
  }

  #scrolled() {
    this.#scrollTop = this.element.scrollTop;
    this.#drawRows();
  }

  #scrollTo(top) {
    this.element.scrollTop = top;
    this.#scrollTop = this.element.scrollTop;
  }

  #resized() {
    const wasHidden = !this.#width;
    if (this.element.clientWidth === this.#width) return this.#scrolled();
    this.#scrollTop = this.element.scrollTop;
    this.#width = this.element.clientWidth;
    this.#layOut();
    if (wasHidden) this.#reveal();
  }

  #layOut() {
    const store = this.#store;
    const focused = this.#body.querySelector("input:focus")?.closest("[role=row]").dataset.path;
    this.element.hidden = !store.metric;
    this.#drawn.clear();
    fill(this.#body);
    if (!store.metric) return;

    this.#whole = largestOf(store.table.frame.columns[store.keyOf(store.metric.measure)]) || 1;
    const deepest = store.lines.reduce((most, { level }) => Math.max(most, level), 0);
    this.#squeeze = Math.min(1, (this.#width > 900 ? 14 : 8) / (deepest || 1));
    this.#columns = this.#fittingColumns();
    this.element.style.setProperty("--nbprof-columns", this.#template());
    this.element.setAttribute("aria-rowcount", store.lines.length + 1);
    this.#body.style.height = `${Math.max(1, store.lines.length) * ROW_HEIGHT}px`;
    if (!store.lines.length) {
      const why = store.query ? "No name or class matches the filter." : store.data.whyNoClasses;
      fill(this.#body, h("div", { class: "nothing" }, why));
    }
    this.#drawHead();
    this.#drawRows();
    // Ticking a row's box draws the row anew.
    const row = focused && [...this.#body.children].find(({ dataset }) => dataset.path === focused);
    if (row) row.querySelector("input")?.focus({ preventScroll: true });
  }

  /** With room for its marks, the twisty and a count of repeats. */
  #nameWidth({ name, path }, level) {
    const marks = this.#store.marks.get(path) ?? [];
    const length = marks.reduce((sum, { text }) => sum + text.length + 1, name.length);
    return level * INDENT + length * CHARACTER + 40;
  }

  /** Spare width goes to the names on screen, then to their classes, then to all that stretch. */
  #template() {
    const { lines } = this.#store;
    let left = this.#width - this.#widthBesideName(this.#columns);
    // The figures come before the bar, which only draws one of them.
    const isNarrow = this.#width > 0 && left < WIDTHS.name;
    this.element.classList.toggle("nbprof-narrow", isNarrow);
    const names = largestOf(lines.map(({ node, level }) => this.#nameWidth(node, level)));
    const widths = this.#columns.map((column) => {
      const width = this.#widthOf(column);
      if (column.key !== "type") return `${width}px`;
      const wanted = (largestOf(lines.map(({ node }) => node.classes.length)) + 1) * CHARACTER;
      const extra = Math.max(0, Math.min(wanted - width, left - Math.max(WIDTHS.name, names)));
      left -= extra;
      return `minmax(${width + extra}px,3fr)`;
    });
    if (isNarrow) return `minmax(${WIDTHS.narrowName}px,1fr) ${widths.join(" ")}`;
    const name = Math.max(WIDTHS.name, Math.min(this.#longestName, left));
    return `minmax(${name}px,5fr) ${widths.join(" ")} minmax(${WIDTHS.bar}px,3fr)`;
  }

  #widthOf({ key, label, unit, signed }) {
    const usual = WIDTHS[key] ?? WIDTHS[unit] ?? WIDTHS[signed ? "signed" : "other"];
    const digits = unit === "calls" ? formatCount(this.#mostCalls).length + 2 : 0;
    return Math.max(usual, Math.max(digits, label.length + 1) * CHARACTER);
  }

  #widthBesideName(columns) {
    return columns.reduce((sum, column) => sum + this.#widthOf(column), WIDTHS.bar);
  }

  #fittingColumns() {
    const store = this.#store;
    let columns = store.columns;
    if (store.lines.some(({ node }) => node.members)) columns = [...columns, SPREAD_COLUMN];
    const name = Math.max(WIDTHS.name, Math.min(this.#longestName, NAME_SHARE * this.#width));
    // The least useful columns go well before the names would be squeezed.
    const room = (spare) => this.#width - name - (spare === 4 ? 80 : 0);
    const inUse = [store.sort?.key, store.metric.measure];
    for (let spare = 4; spare > 0 && this.#width; spare--) {
      if (this.#widthBesideName(columns) <= room(spare)) break;
      columns = columns.filter((c) => c.spare !== spare || inUse.includes(c.key));
    }
    return columns;
  }

  #drawHead() {
    const store = this.#store;
    const { metric, byClass } = store;
    const name = {
      key: "name",
      label: byClass ? "Class" : "Module",
      unit: "text",
      help: byClass
        ? "Totals for each class. A module inside one of its own class counts once."
        : "Each module under its caller, beside optimizers, data loaders and sections.",
    };
    const swatch = (part, short) =>
      h("span", { class: `key ${part}` }, h("span", {}, part), h("abbr", { title: part }, short));
    /** @type {string | Element[]} */
    let legend = `${metric.device.toUpperCase()} ${metric.unit === "ms" ? "time" : "memory"}`;
    if (metric.parts.length) legend = [swatch("forward", "fwd"), swatch("backward", "bwd")];
    let help = `${metric.title}, as a share of the whole.`;
    if (store.data.isComparison) {
      legend = [
        h("span", { class: "key better" }, "less"),
        h("span", { class: "key worse" }, "more"),
      ];
      help = `The change in ${metric.title}, against the largest change.`;
    }
    const drawn = store.columns.find(({ key }) => key === store.keyOf(metric.measure));
    const bar = { ...drawn, legend, unit: "bar", help };
    const focused = [...this.#head.children].indexOf(this.#head.getRootNode().activeElement);
    fill(
      this.#head,
      [name, ...this.#columns, bar].map((column) => this.#heading(column)),
    );
    this.#head.children[focused]?.focus();
  }

  #heading(column) {
    const store = this.#store;
    const { key, label, unit, help } = column;
    const align = unit === "text" || unit === "bar" ? `text heading-${unit}` : "number";
    const attributes = { role: "columnheader", class: `cell ${align}`, title: help };
    if (unit === "spread") return h("div", attributes, label);
    const isSorted = store.sort?.key === key && unit !== "bar";
    const onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      store.cycleSort(column);
    };
    return h(
      "div",
      {
        ...attributes,
        tabindex: 0,
        "aria-sort": isSorted ? (store.sort.descending ? "descending" : "ascending") : "none",
        onclick: () => store.cycleSort(column),
        onkeydown,
      },
      column.legend ?? label,
    );
  }

  #drawRows() {
    const { lines, metric } = this.#store;
    if (!metric) return;
    let [first, end] = [0, lines.length];
    if (lines.length > ALWAYS_DRAWN) {
      const top = Math.min(Math.floor(this.#scrollTop / ROW_HEIGHT), lines.length - VISIBLE_LINES);
      first = Math.max(0, top - OVERSCAN);
      end = Math.min(end, top + VISIBLE_LINES + OVERSCAN);
    }
    for (const [at, element] of this.#drawn) {
      if (at >= first && at < end) continue;
      element.remove();
      this.#drawn.delete(at);
    }
    // Backwards, so that each row can go in before the next and the DOM keeps the screen's order.
    for (let at = end - 1; at >= first; at--) {
      if (this.#drawn.has(at)) continue;
      this.#drawn.set(at, this.#row(lines[at], at));
      this.#body.insertBefore(this.#drawn.get(at), this.#drawn.get(at + 1) ?? null);
    }
    this.#markSelection();
  }

  #row(line, at) {
    const { node, level, open, dimmed, place, among } = line;
    const idle = node.text("kind") === "uncalled" && !node.members;
    const attributes = {
      role: "row",
      id: `${this.#id}-${at}`,
      class: dimmed || idle ? "row dimmed" : "row",
      style: `top:${at * ROW_HEIGHT}px`,
      "data-path": node.path || null,
      "aria-rowindex": at + 2,
      "aria-level": level + 1,
      "aria-posinset": place,
      "aria-setsize": among,
      "aria-expanded": node.children.length ? String(open) : null,
    };
    const cells = rowCells(this.#store, line, this.#columns, this.#whole, this.#squeeze);
    return h("div", attributes, cells);
  }

  #markSelection() {
    this.element.removeAttribute("aria-activedescendant");
    for (const [at, element] of this.#drawn) {
      const isSelected = this.#store.isSelected(this.#store.lines[at].node);
      element.setAttribute("aria-selected", isSelected);
      if (isSelected) this.element.setAttribute("aria-activedescendant", element.id);
    }
  }

  #selectedLine() {
    return this.#store.lines.findIndex(({ node }) => this.#store.isSelected(node));
  }

  #reveal(margin = 3) {
    const at = this.#selectedLine();
    if (at < 0) return;
    const { scrollTop, clientHeight } = this.element;
    const lowest = (at + 1 + margin) * ROW_HEIGHT + this.#head.offsetHeight - clientHeight;
    this.#scrollTo(Math.min(Math.max(scrollTop, lowest), (at - margin) * ROW_HEIGHT));
    this.#drawRows();
  }

  #click({ target, detail: clicks }) {
    const row = target.closest("[role=row]");
    if (!row || target.closest(".nbprof-link, input, label")) return;
    const { node } = this.#store.lines[row.getAttribute("aria-rowindex") - 2];
    if (target.closest(".nbprof-twisty") || clicks === 2) this.#store.toggle(node);
    else this.#store.select(node);
    this.element.focus({ preventScroll: true });
  }

  #key(event) {
    const store = this.#store;
    const modified = event.ctrlKey || event.metaKey || event.altKey || event.shiftKey;
    if (event.target !== this.element || modified || !store.lines.length) return;
    if (event.key === "Escape") return store.select(null);
    const from = this.#selectedLine();
    const page = Math.floor(this.element.clientHeight / ROW_HEIGHT) - 2;
    const entering = from < 0 && event.key === "ArrowDown";
    const to = entering ? 0 : pressKey(store, event.key, Math.max(from, 0), page);
    if (to === null) return;
    event.preventDefault();
    store.select(store.lines[to].node);
    this.#reveal(0);
  }
}
