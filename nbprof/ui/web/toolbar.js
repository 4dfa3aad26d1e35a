// The controls above the tree.

import { fill, h, watch } from "./dom.js";
import { downloadButton } from "./download.js";
import { repeatsIn } from "./repeats.js";

// Looking through a larger table would delay its first paint, so it always gets the Fold button.
const SEARCHED_FOR_REPEATS = 2000;

/** @param {Store} store */
export function toolbar(store) {
  const { nodes } = store.table;
  const canFold = nodes.length > SEARCHED_FOR_REPEATS || nodes.some((n) => repeatsIn(n).length);
  const fold = toggleButton(
    store,
    "Fold",
    () => store.fold,
    (on) => store.setFold(on),
  );
  fold.setAttribute("aria-label", "Fold repeats");
  fold.title = "Show siblings that repeat, such as layers, as one row";
  const classes = toggleButton(
    store,
    "By class",
    () => store.byClass,
    (on) => store.setByClass(on),
  );
  classes.title = "Totals for each module class";
  watch(
    store,
    () => [store.byClass],
    () => (fold.disabled = store.byClass),
  );
  return h(
    "div",
    { class: "toolbar" },
    viewButtons(store),
    metricChoice(store),
    store.data.ranks.length > 0 && rankChoice(store),
    partButton(store),
    filterBox(store),
    depthChoice(store),
    h("div", { class: "segments" }, canFold && fold, classes),
    downloadButton(store),
  );
}

/** @param {Store} store */
function toggleButton(store, label, isOn, set) {
  const button = h("button", { type: "button", onclick: () => set(!isOn()) }, label);
  watch(
    store,
    () => [isOn()],
    () => button.setAttribute("aria-pressed", isOn()),
  );
  return button;
}

/** @param {Store} store */
function viewButtons(store) {
  const buttons = Object.entries(store.table.views).map(([view, { label }]) => {
    const button = toggleButton(
      store,
      label,
      () => store.view === view,
      () => store.setView(view),
    );
    button.classList.toggle("nbprof-faint", !store.table.views[view].metrics.length);
    return button;
  });
  return h("div", { class: "segments", role: "group", "aria-label": "View" }, buttons);
}

function choice(label, onchange) {
  return h("select", {
    "aria-label": label,
    title: label,
    onchange: (e) => onchange(e.target.value),
  });
}

const option = (value, label) => h("option", { value }, label);

/** @param {Store} store */
function metricChoice(store) {
  const select = choice("Phase", (label) => store.setMetric(label));
  watch(
    store,
    () => [store.metric],
    () => {
      const text = (label) => (label === "Both" ? "Fwd + bwd" : label);
      fill(
        select,
        store.metrics.map(({ label }) => option(label, text(label))),
      );
      select.title = store.view === "memory" ? "Figure in the bars" : "Phase";
      select.setAttribute("aria-label", select.title);
      select.value = store.metric?.label;
      select.hidden = store.metrics.length < 2;
    },
  );
  return select;
}

/** @param {Store} store */
function rankChoice(store) {
  const select = choice("Rank", (value) => store.setRank(value === "" ? null : Number(value)));
  const ranks = store.data.ranks.map((rank) => option(rank, `Rank ${rank}`));
  fill(select, option("", "Mean of ranks"), ranks);
  watch(
    store,
    () => [store.rank],
    () => (select.value = store.rank ?? ""),
  );
  return select;
}

/** @param {Store} store */
function partButton(store) {
  const onclick = () => store.setPart(null);
  const title = "Show the whole profile again";
  const button = h("button", { class: "chip", type: "button", title, onclick });
  watch(
    store,
    () => [store.part],
    () => {
      button.hidden = !store.part;
      fill(button, store.part?.label);
    },
  );
  return button;
}

/** @param {Store} store */
function filterBox(store) {
  const input = h("input", {
    type: "search",
    placeholder: "Filter",
    title: "Filter by name or class",
    "aria-label": "Filter by name or class",
    spellcheck: "false",
    oninput: () => store.setQuery(input.value),
  });
  watch(
    store,
    () => [store.query],
    () => {
      if (input.value.trim().toLowerCase() !== store.query) input.value = store.query;
    },
  );
  return input;
}

/** @param {Store} store */
function depthChoice(store) {
  const named = { hot: null, all: Infinity };
  const select = choice("Depth", (value) => store.setDepth(value in named ? named[value] : +value));
  const { deepest } = store.table;
  const depths = Array.from({ length: Math.max(0, deepest - 1) }, (_, at) => at + 1);
  fill(
    select,
    h("option", { value: "custom", hidden: "" }, "Depth"),
    option("hot", "Hot path"),
    depths.map((depth) => option(depth, `Depth ${depth}`)),
    option("all", "All levels"),
  );
  watch(
    store,
    () => [store.depth, store.isCustom, store.byClass],
    () => {
      const { depth } = store;
      const value = depth === null ? "hot" : depth >= deepest ? "all" : depth || "custom";
      select.value = store.isCustom ? "custom" : value;
      select.disabled = store.byClass;
    },
  );
  return select;
}
