// The operators or kernels that cost a row the most, its children's included. In a comparison,
// those that changed the most.

import { h, meter } from "./dom.js";
import { formatCount, formatValue } from "./format.js";

const OPERATORS_SHOWN = 6;

function totalsWithin(ops, paths, key, phase) {
  const { columns, names } = ops;
  const totals = new Map();
  columns[key]?.forEach((ms, at) => {
    if (!ms || !paths.has(columns.path[at]) || (phase && columns.phase[at] !== phase)) return;
    const id = `${columns.op[at]} ${columns.phase[at]}`;
    const blank = { name: names[columns.op[at]], phase: columns.phase[at], ms: 0, calls: 0 };
    const total = totals.get(id) ?? blank;
    total.fuses ??= columns.fuses?.[at];
    total.ms += ms;
    total.calls += columns.calls[at];
    totals.set(id, total);
  });
  return [...totals.values()].sort((a, b) => Math.abs(b.ms) - Math.abs(a.ms));
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
export function operatorList(store, node) {
  const { isComparison } = store.data;
  const { ops } = store.part ?? store.data;
  if (!ops.size) return null;
  const paths = store.table.pathsWithin(node);
  const phase = { Forward: "forward", Backward: "backward" }[store.metric.label];
  const kinds = [
    ["cpu_self_ms", "Top operators"],
    ...(store.data.namesKernels ? [["cuda_ms", "Top kernels"]] : []),
  ];
  if (store.metric.device === "cuda") kinds.reverse();
  for (const [key, title] of kinds) {
    const totals = totalsWithin(ops, paths, key, phase);
    if (!totals.length) continue;
    const tone = (pass, ms) => {
      if (isComparison) return ms > 0 ? "worse" : "better";
      return pass === "backward" ? pass : "forward";
    };
    const count = (calls) =>
      isComparison ? calls && `${formatValue(calls, "calls", true)}×` : `×${formatCount(calls)}`;
    const entry = ({ name, phase: pass, ms, calls, fuses }) =>
      h(
        "li",
        { title: `${name} (${pass})${fuses ? `, fuses ${fuses}` : ""}` },
        h("span", { class: "code" }, name.replace(/^void /, "")),
        h("span", { class: "muted" }, count(calls)),
        h("span", {}, formatValue(ms, "ms", isComparison)),
        meter(Math.abs(ms / totals[0].ms), `var(--nbprof-${tone(pass, ms)})`),
      );
    const shown = totals.slice(0, OPERATORS_SHOWN);
    const scope = shown.length < totals.length ? `, ${shown.length} of ${totals.length}` : "";
    const heading = h("div", { class: "muted" }, title + (isComparison ? " by change" : "") + scope);
    return h("div", { class: "ranking" }, heading, h("ol", {}, shown.map(entry)));
  }
  return null;
}
