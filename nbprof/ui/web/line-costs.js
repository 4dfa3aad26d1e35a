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
 * it cost in each. What no line claims has no `line`.
 * @param {Store} store
 * @param {Set<string> | null} paths
 */
export function lineCosts(store, paths = null) {
  const { entries, sites } = store.data.features.lines;
  const figures = lineFigures(store.metric);
  const totals = new Map();
  entries.columns.path?.forEach((path, at) => {
    if (paths && !paths.has(path)) return;
    const site = entries.columns.site[at];
    if (!totals.has(site)) {
      const [file, line, source] = ["file", "line", "source"].map((k) => sites.columns[k]?.[site]);
      const parts = figures.map((figure) => ({ ...figure, value: 0 }));
      totals.set(site, { file, line: file && line, source, parts, cost: 0, hits: 0, rows: [] });
    }
    const total = totals.get(site);
    let cost = 0;
    for (const part of total.parts) {
      const value = entries.columns[part.key]?.[at] ?? 0;
      part.value += value;
      cost += value;
    }
    total.cost += cost;
    total.hits += entries.columns.hits[at];
    if (cost) total.rows.push({ path, cost });
  });
  return [...totals.values()].sort((a, b) => b.cost - a.cost);
}

/** A line's figure, and a bar of it as a share of `whole`, forward and backward apart. */
export function lineCostCells(store, { cost, parts, hits }, whole) {
  const amount = (value) => formatValue(value, store.metric.unit);
  const title = [
    ...parts.filter(({ label }) => label).map(({ label, value }) => `${label} ${amount(value)}`),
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
