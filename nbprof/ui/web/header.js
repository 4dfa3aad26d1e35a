// What stands around the tree: header, failure, findings, memory budget and notes.

import { fill, h, meter, pathLink, watch } from "./dom.js";
import { formatValue } from "./format.js";
import { snippet } from "./snippet.js";

const NOTES_SHOWN = 3;
const OUTSIDERS_SHOWN = 4;

/** Text in which Python stands between backticks. */
function withCode(text) {
  return text.split(/`([^`]+)`/).map((piece, at) => (at % 2 ? h("span", { class: "code" }, piece) : piece));
}

/** One line, with the facts that fit. It opens to all of them, each with its meaning. */
export function headerLine({ data }) {
  const fact = ({ text, help, lead }) => {
    const [figure, aside] = text.split(/(?= \(.*\)$)/);
    const parts = [figure, aside && h("span", { class: "aside" }, aside)];
    return h("span", { class: lead ? "lead" : "", title: help }, parts);
  };
  const meaning = ({ text, help }) => [h("dt", {}, text), h("dd", { class: "muted" }, help)];
  const list = h("dl", { class: "meanings" });
  return h(
    "details",
    { class: "about", ontoggle: () => fill(list, data.facts.map(meaning)) },
    h(
      "summary",
      {},
      h("span", { class: "header" }, data.facts.map(fact)),
      h("span", { class: "explain" }, "More"),
    ),
    list,
  );
}

export function failureBanner(store) {
  const { banner } = store.data;
  if (!banner) return null;
  const owner = ([path, size]) => h("li", {}, h("b", {}, size), pathLink(store, path));
  const held = ({ label, bytes, detail }) =>
    h(
      "li",
      {},
      h("b", {}, formatValue(bytes, "bytes")),
      label,
      detail && h("span", { class: "muted" }, ": ", withCode(detail)),
    );
  return h(
    "div",
    { class: "banner", role: "alert" },
    h("div", {}, h("b", {}, banner.title), banner.path && [" in ", pathLink(store, banner.path)]),
    banner.message && h("div", { class: "muted" }, banner.message),
    banner.owners.length > 0 && ["Held the most:", h("ul", {}, banner.owners.map(owner))],
    banner.held.length > 0 && h("ul", {}, banner.held.map(held)),
    banner.remedy && h("div", {}, withCode(banner.remedy)),
  );
}

/** One finding at a time gives its evidence, so that the tree stays on the first screen. */
export function findingList(store) {
  const item = (finding, at) => {
    const onclick = async () => {
      for (const other of list.querySelectorAll("button")) {
        other.setAttribute("aria-expanded", other === button);
      }
      const isAboutMemory = (finding.saving_ms ?? finding.cost_ms ?? null) === null;
      const views = isAboutMemory ? ["memory"] : ["cuda", "cpu"];
      const view = views.find((name) => store.table.views[name].metrics.length);
      if (view && !views.includes(store.view)) store.setView(view);
      if (store.part) store.setPart(null);
      for (const feature of store.features) await feature.onFinding?.(store, finding);
      store.selectPath(finding.path);
    };
    const button = h(
      "button",
      { class: "finding", type: "button", "aria-expanded": String(at === 0), onclick },
      h("b", {}, finding.title),
      h("span", { class: "where" }, h("bdi", {}, finding.path)),
      h("span", { class: "saving" }, finding.saving),
      h(
        "span",
        { class: "why" },
        h("span", { class: "muted" }, finding.evidence),
        " ",
        withCode(finding.action),
      ),
    );
    return h("li", {}, button, finding.code && snippet("Code", finding.code));
  };
  const { findings } = store.data;
  const list = h("ol", { class: "findings", "aria-label": "Findings" }, findings.map(item));
  return list;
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

/** With the totals by class, the rows that belong to no module, such as the optimizer's. */
export function outsideClasses(store) {
  const element = h("div", { class: "outside" });
  const describe = () => {
    const { metric, table, data } = store;
    const own = (node) => node.value(store.keyOf(metric.own));
    const isModule = (node) => data.moduleKinds.includes(node.text("kind"));
    const rows = table.nodes
      .filter((node) => !isModule(node) && own(node) && !node.ancestors().some(isModule))
      .sort((a, b) => Math.abs(own(b)) - Math.abs(own(a)));
    const amount = (nodes) => {
      const sum = nodes.reduce((total, node) => total + own(node), 0);
      const share = formatValue((100 * sum) / table.root.value(metric.measure), "percent");
      return formatValue(sum, metric.unit, data.isComparison) + (data.isComparison ? "" : ` (${share})`);
    };
    const part = (name, nodes) => h("span", { class: "part" }, name, " ", amount(nodes));
    const rest = rows.splice(OUTSIDERS_SHOWN);
    const link = (row) => pathLink(store, row.path, row.parent ? row.name : "the cell's own code");
    return (
      rows.length > 0 && [
        "Outside any module: ",
        rows.map((row) => part(link(row), [row])),
        rest.length > 0 && part(`${rest.length} more`, rest),
      ]
    );
  };
  watch(
    store,
    () => [store.byClass, store.metric],
    () => fill(element, store.byClass && store.metric && describe()),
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
