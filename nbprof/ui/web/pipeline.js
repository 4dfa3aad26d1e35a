// A loader's stages, in its details.

import { h, meter } from "./dom.js";
import { formatValue } from "./format.js";

const STAGES_SHOWN = 12;

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function stageList(store, node) {
  const { stages, inWorkers } = store.data.features.pipeline;
  const { path, stage, calls, cpu_ms: ms } = stages.columns;
  const own = [...path.keys()].filter((at) => path[at] === node.path);
  if (!own.length || store.rank != null) return null;
  const slowest = [...own].sort((a, b) => ms[b] - ms[a]).slice(0, STAGES_SHOWN);
  const entry = (at) =>
    h(
      "li",
      { title: stage[at] },
      h("span", { class: "code" }, stage[at]),
      h("span", { class: "muted" }, `×${formatValue(calls[at], "calls")}`),
      h("span", {}, formatValue(ms[at], "ms")),
      meter(ms[at] / ms[slowest[0]], "var(--nbprof-forward)"),
    );
  const scope = slowest.length < own.length ? `, the slowest ${slowest.length} of ${own.length}` : "";
  const where = inWorkers.includes(node.path) ? ", summed over the workers" : "";
  const heading = h("div", { class: "muted" }, `Stages${scope}${where}`);
  return h("div", { class: "ranking stages" }, heading, h("ol", {}, slowest.map(entry)));
}

export const pipelineFeature = { name: "pipeline", section: stageList };
