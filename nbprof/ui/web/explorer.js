// The explorer, put together from its parts. The widget and the exported page both mount this.

import {
  failureBanner,
  findingList,
  headerLine,
  memoryBudget,
  noteList,
  outsideClasses,
  statusLine,
} from "./header.js";
import { Charts } from "./charts.js";
import { detailsPanel } from "./details.js";
import { h } from "./dom.js";
import { Grid } from "./grid.js";
import { toolbar } from "./toolbar.js";

// A notebook would take arrows and letters for its own commands. It still gets those that save the
// notebook or run a cell.
function isPlain({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  return !ctrlKey && !metaKey && !altKey && !(shiftKey && key === "Enter");
}

/**
 * Draw `store` as the only child of `parent`, with the chart `kind` open. Returns the clean-up.
 * @param {Store} store
 * @param {string | null} kind
 */
export function mount(parent, store, kind = null) {
  const grid = new Grid(store);
  const charts = new Charts(store, kind);
  const screen = h(
    "div",
    { class: "screen" },
    failureBanner(store),
    headerLine(store),
    findingList(store),
    toolbar(store),
    h(
      "div",
      { class: "tree" },
      memoryBudget(store),
      store.features.map((feature) => feature.strip?.(store)),
      outsideClasses(store),
      statusLine(store),
      grid.element,
    ),
    h("div", { class: "dock" }, charts.bar, charts.element, detailsPanel(store)),
  );
  // A frame around one output, as in Colab, is only as tall as what it holds.
  const height = window === window.top ? "100vh" : `${outerHeight - 130}px`;
  const onkeydown = (event) => isPlain(event) && event.stopPropagation();
  const attributes = { class: "live", style: `--window:${height}`, onkeydown };
  const element = h("div", attributes, screen, noteList(store));
  // Notebook 7 takes a key on its way down, before `onkeydown`, unless it finds this attribute.
  const claimKey = (event) =>
    element.contains(event.target) &&
    event.target.toggleAttribute("data-lm-suppress-shortcuts", isPlain(event));
  window.addEventListener("keydown", claimKey, true);
  // A link or a button may be gone once it has done its work. The tree then takes the keyboard.
  element.addEventListener("click", ({ target }) => {
    const isGone = !target.isConnected || target.hidden;
    if (isGone && target.closest("button")) grid.element.focus({ preventScroll: true });
  });
  element.classList.add("nbprof", "tex2jax_ignore", "mathjax_ignore");
  parent.replaceChildren(element);
  return () => {
    window.removeEventListener("keydown", claimKey, true);
    grid.destroy();
    charts.destroy();
    element.remove();
  };
}
