// `Profile.lines`, summed over rows for the current metric.

import { h } from "./dom.js";
import { formatValue } from "./format.js";

/** "Cell In[1], line 38" or "model.py:38". */
export function placeOfLine(file, line) {
  return file.startsWith("Cell") ? `${file}, line ${line}` : `${file.split(/[/\\]/).at(-1)}:${line}`;
}

/** The columns that make up the metric's figure, each with the colour of its part of a bar. */
function lineFigures({ unit, device, measure, colour }) {
  if (unit !== "ms" || measure !== `${device}_ms`) return [{ key: measure, colour }];
  return [
    { key: `${device}_fwd_ms`, colour: "var(--nbprof-forward)", label: "forward" },
    { key: `${device}_bwd_ms`, colour: "var(--nbprof-backward)", label: "backward" },
  ];
}

/**
 * Each line's totals over the rows in `paths`, or over all rows, costliest first. `rows` has what
 * it cost in each. What no line claims has no `line`. Of the children that a line called, those
 * count for which `counts(file, spentIn)` holds.
 * @param {Store} store
 * @param {Set<string> | null} paths
 */
export function lineCosts(store, paths, counts) {
  const { entries, calls, sites } = store.data.features.lines;
  const figures = lineFigures(store.metric);
  const totals = new Map();
  for (const { columns } of [entries, calls]) {
    columns.path?.forEach((path, at) => {
      const site = columns.site[at];
      const [file, line, source] = ["file", "line", "source"].map((k) => sites.columns[k]?.[site]);
      if (paths && !paths.has(path)) return;
      if (columns.spent_in && !counts(file, columns.spent_in[at])) return;
      if (!totals.has(site)) {
        const parts = figures.map((figure) => ({ ...figure, value: 0 }));
        const amounts = { parts, cost: 0, children: 0, hits: 0, rows: new Map() };
        totals.set(site, { file, line: file && line, source, ...amounts });
      }
      const total = totals.get(site);
      let cost = 0;
      for (const part of total.parts) {
        const value = columns[part.key]?.[at] ?? 0;
        part.value += value;
        cost += value;
      }
      total.cost += cost;
      if (columns.spent_in) total.children += cost;
      else total.hits += columns.hits[at];
      if (cost) total.rows.set(path, (total.rows.get(path) ?? 0) + cost);
    });
  }
  return [...totals.values()].sort((a, b) => b.cost - a.cost);
}

/**
 * The user's lines, each with the library code that it calls, and then the others. This follows
 * `costliest` in analysis/lines.py.
 * @param {Store} store
 */
export function rankedLines(store) {
  const { libraries, notableShare } = store.data.features.lines;
  const isUsers = (file) => !libraries.includes(file);
  const costs = lineCosts(store, null, (file, spentIn) => isUsers(file) && spentIn === "library");
  const whole = costs.reduce((sum, { cost, children }) => sum + cost - children, 0);
  const leads = ({ file, cost }) => Number(isUsers(file) && cost >= notableShare * whole);
  return costs
    .filter(({ line, cost }) => line && cost > 0)
    .map((cost) => ({ ...cost, leads: leads(cost) }))
    .sort((a, b) => b.leads - a.leads);
}

/** A line's figure, and a bar of it as a share of `whole`, forward and backward apart. */
export function lineCostCells(store, { cost, children, parts, hits }, whole) {
  const amount = (value) => formatValue(value, store.metric.unit);
  const title = [
    ...parts.filter(({ label }) => label).map(({ label, value }) => `${label} ${amount(value)}`),
    children && `self ${amount(cost - children)}`,
    hits && `${formatValue(hits, "calls")} ${hits === 1 ? "hit" : "hits"}`,
  ]
    .filter(Boolean)
    .join(", ");
  const piece = ({ value, colour }) =>
    h("span", { style: `width:${(100 * value) / whole}%;background:${colour}` });
  return [
    h("span", { class: "line-cost", title }, cost > 0 && amount(cost)),
    h("span", { class: "line-bar", title }, cost > 0 && parts.map(piece)),
  ];
}

/** What the lines' figures are of, where that is not what the tree shows. */
export function lineScope(store) {
  if (store.data.isComparison) return ", after the change";
  if (store.part) return ", over the whole run";
  return store.rank === null ? "" : ", as the mean of all ranks";
}
