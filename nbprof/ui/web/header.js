// What stands around the tree: header, failure, findings, memory budget and notes.

import { fill, h, meter, pathLink, watch } from "./dom.js";
import { formatValue } from "./format.js";

const NOTES_SHOWN = 3;

export function headerLine({ data }) {
  const fact = ({ text, help, lead }) =>
    h("span", { class: lead ? "lead" : "", title: help }, text);
  return h("div", { class: "header" }, data.facts.map(fact));
}

export function failureBanner(store) {
  const { banner } = store.data;
  if (!banner) return null;
  const owner = ([path, size]) => h("li", {}, h("b", {}, size), pathLink(store, path));
  return h(
    "div",
    { class: "banner", role: "alert" },
    h("div", {}, h("b", {}, banner.title), banner.path && [" in ", pathLink(store, banner.path)]),
    banner.message && h("div", { class: "muted" }, banner.message),
    banner.owners.length > 0 && ["Held the most:", h("ul", {}, banner.owners.map(owner))],
  );
}

export function findingList(store) {
  const item = (finding) => {
    const onclick = () => {
      if (finding.saving_ms === null && store.table.views.memory.metrics.length) {
        store.setView("memory");
      }
      store.selectPath(finding.path);
    };
    const button = h(
      "button",
      { class: "finding", type: "button", onclick },
      h("b", {}, finding.title),
      h("span", { class: "where" }, h("bdi", {}, finding.path)),
      h("span", { class: "saving" }, finding.saving),
      h(
        "span",
        { class: "why" },
        h("span", { class: "muted" }, finding.evidence),
        " ",
        finding.action,
      ),
    );
    return h("li", {}, button);
  };
  const { findings } = store.data;
  if (!findings.length) return null;
  return h("ol", { class: "findings", "aria-label": "Findings" }, findings.map(item));
}

/** In the memory view, the cell's peak beside the usual owners of memory, on one scale. */
export function memoryBudget(store) {
  const element = h("div", { class: "budget" });
  watch(
    store,
    () => [store.metric, store.table],
    () => {
      const applies = store.view === "memory" && store.metric && store.rank === null && !store.part;
      const shares = applies ? store.data.budgets[store.metric.device] : [];
      const largest = Math.max(...shares.map(({ bytes }) => bytes));
      const tile = ({ label, bytes, help }, at) =>
        h(
          "div",
          { title: help },
          h("span", { class: "muted" }, label),
          h("b", {}, formatValue(bytes, "bytes")),
          meter(bytes / largest, `var(--nbprof-${at ? "neutral" : "memory"})`),
        );
      fill(element, shares.map(tile));
    },
  );
  return element;
}

/** Why the view is empty, or what is loading. */
export function statusLine(store) {
  const element = h("div", { class: "status", role: "status" });
  const text = () => store.status ?? store.table.views[store.view].whyEmpty;
  watch(
    store,
    () => [text()],
    () => fill(element, text()),
  );
  return element;
}

export function noteList(store) {
  const element = h("div", { class: "notes" });
  watch(
    store,
    () => [store.view],
    () => {
      const notes = store.table.views[store.view].notes.map((note) =>
        h("div", { class: "note" }, note),
      );
      const rest = notes.length > NOTES_SHOWN + 1 ? notes.splice(NOTES_SHOWN) : [];
      const summary = h("summary", {}, `${rest.length} more notes`);
      fill(element, notes, rest.length > 0 && h("details", {}, summary, rest));
    },
  );
  return element;
}
