// The panel that describes the selected row.

import { fill, h, meter, pathLink, watch } from "./dom.js";
import { formatCount, formatInterval, formatValue, MISSING } from "./format.js";
import { operatorList } from "./operators.js";
import { marksOf, sparkline } from "./row.js";

const INSTANCES_SHOWN = 6;
const SPREAD_BARS = 120;

const asTime = (value) => formatValue(value, "ms");
const asSize = (value) => formatValue(value, "bytes");
const joined = (...parts) =>
  parts.some(Boolean) && parts.filter(Boolean).map((part) => h("span", { class: "part" }, part));

/** The entries for `path` in a frame from Python, as an object. */
function recordOf(frame, path) {
  const at = frame?.columns.path?.indexOf(path) ?? -1;
  if (at < 0) return {};
  return Object.fromEntries(Object.entries(frame.columns).map(([key, all]) => [key, all[at]]));
}

/** @param {Store} store */
export function detailsPanel(store) {
  const element = h("section", { class: "details", "aria-label": "Details" });
  watch(
    store,
    () => [store.selection, store.metric, store.choices],
    () => {
      fill(element, store.selection && store.metric && describe(store, store.selection));
    },
  );
  return element;
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function describe(store, node) {
  const isRow = Boolean(node.path) && !node.members;
  const extra = recordOf(store.data.details, node.path);
  const gpu = store.table.views.cuda.label;
  const figures = store.data.isComparison ? changeFacts(node, gpu) : figureFacts(node, gpu);
  // Their facts are those of the whole run. A section says so itself.
  const features = store.part ? [] : store.features;
  const facts = [
    ...identityFacts(node, extra),
    ...marksOf(store, node).map(({ text, help }) => [text[0].toUpperCase() + text.slice(1), help]),
    ...figures,
    ["Fused", extra.fused_into && node.text("kind") !== "fused" && fusedInto(store, extra)],
    ...features.flatMap((feature) => feature.facts?.(store, node) ?? []),
    ...(isRow && !store.part ? [...callFacts(node, extra, gpu), ...rankFacts(store, node)] : []),
    ...(node.members ? spreadFacts(store, node) : []),
  ].filter(([, value]) => value);
  const lists = [
    ...store.features.map((feature) => feature.section?.(store, node)),
    !isRow && instanceList(store, node),
    operatorList(store, node),
  ].filter(Boolean);
  const hint = store.part
    ? `${store.part.label}. Other figures that only the whole run has are left out.`
    : !lists.length && store.data.whyNoOps;

  const title = node.members ? `${node.path} and ${node.members.length - 1} repeats` : node.path;
  const onclick = () => store.select(null);
  return [
    h(
      "div",
      { class: "title" },
      h("b", {}, title || node.name),
      h("button", { class: "close", type: "button", "aria-label": "Close details", onclick }, "×"),
    ),
    h(
      "div",
      { class: "panes" },
      h(
        "dl",
        {},
        facts.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]),
      ),
      lists,
    ),
    hint && h("div", { class: "muted" }, hint),
  ];
}

const fusedInto = (store, extra) => ["Some of its work is in ", pathLink(store, extra.fused_into)];

function identityFacts(node, extra) {
  const code = (text) => text && h("span", { class: "code" }, text);
  const joint = extra.source_file?.startsWith("Cell") ? ", line " : ":";
  const line = extra.source_line ? joint + extra.source_line : "";
  const source = extra.source_file && extra.source_file + line;
  const tensors = (side) => code(joined(node.text(`${side}_shapes`), extra[`${side}_dtypes`]));
  const remark = {
    uncalled: "It was never called.",
    container: "Only its children or methods ran.",
    method: "A method of the model. The modules that it called have their own rows.",
    scripted: "It ran as TorchScript, as one piece.",
  }[node.text("kind")];
  return [
    ["Class", node.path && code(node.classes + (extra.extra_repr ? `(${extra.extra_repr})` : ""))],
    [
      "Source",
      source &&
        h(
          "span",
          { class: "code", title: source },
          source.replace(/^.*[/\\](site|dist)-packages[/\\]/, ""),
        ),
    ],
    ["Input", tensors("input")],
    ["Output", tensors("output")],
    ["Note", remark],
  ];
}

function figureFacts(node, gpu) {
  const labelled = (label, key, format) =>
    node.value(key) > 0 && `${label} ${format(node.value(key))}`;
  const time = (device) =>
    node.value(`${device}_ms`) > 0 &&
    joined(
      asTime(node.value(`${device}_ms`)),
      labelled("self", `${device}_self_ms`, asTime),
      node.value(`${device}_bwd_ms`) > 0 && labelled("forward", `${device}_fwd_ms`, asTime),
      labelled("backward", `${device}_bwd_ms`, asTime),
      labelled("±", `${device}_ms_std`, asTime),
    );
  const memory = (device) =>
    joined(
      ...Object.entries({
        alloc: "allocated",
        freed: "freed",
        peak: "peak",
        at_peak: "at peak",
        held: "held",
      }).map(([part, label]) => {
        const total = labelled(label, `${device}_${part}_bytes`, asSize);
        const own = node.children.length ? node.value(`${device}_self_${part}_bytes`) : NaN;
        return total && (own >= 0 ? `${total} (self ${asSize(own)})` : total);
      }),
    );
  const [params, flops] = [node.value("params"), node.value("flops")];
  const seconds = (node.value("cuda_ms") || node.value("cpu_ms")) / 1000;
  const inFlops = (value, unit) => formatValue(value, "count").replace(/^[\d.]+$/, "$& ") + unit;
  return [
    [
      "Parameters",
      params >= 0 && joined(formatCount(params), params && asSize(node.value("param_bytes"))),
    ],
    ["CPU time", time("cpu")],
    [`${gpu} time`, time("cuda")],
    ["CPU memory", memory("cpu")],
    [`${gpu} memory`, memory("cuda")],
    [
      "Compute",
      flops > 0 && joined(inFlops(flops, "FLOP"), seconds && inFlops(flops / seconds, "FLOP/s")),
    ],
  ];
}

function changeFacts(node, gpu) {
  const figures = [
    ["Calls", "calls", "calls"],
    ["Parameters", "params", "count"],
    ...[
      ["CPU", "cpu"],
      [gpu, "cuda"],
    ].flatMap(([name, device]) => [
      [`${name} time`, `${device}_ms`, "ms"],
      [`${name} self`, `${device}_self_ms`, "ms"],
      [`${name} peak`, `${device}_peak_bytes`, "bytes"],
      [`${name} held`, `${device}_held_bytes`, "bytes"],
    ]),
    ["FLOPs", "flops", "count"],
  ];
  return figures.map(([label, figure, unit]) => {
    const [before, after] = [node.value(`${figure}_before`), node.value(`${figure}_after`)];
    const percent = formatValue(node.value(`${figure}_percent`), "percent", true);
    const change = before !== after && percent !== MISSING ? ` (${percent})` : "";
    const text = `${formatValue(before, unit)} → ${formatValue(after, unit)}${change}`;
    const ends = node.interval(figure.replace(/_ms$/, "_ratio"));
    const range = ends[0] >= 0 && `95% interval ${formatInterval(...ends)}`;
    return [label, (before || after) && joined(text, range)];
  });
}

function callFacts(node, extra, gpu) {
  const { first_call_ms: first, later_call_ms: later, launches, syncs } = extra;
  const calls = node.value("calls");
  const communication = (name, value) => value > 0 && `${name} ${asTime(value)}`;
  return [
    [
      "Calls",
      calls > 0 &&
        joined(
          formatCount(calls),
          first > 0 && `first ${asTime(first)}`,
          later > 0 && `later ${asTime(later)} each`,
        ),
    ],
    [
      "With modules inside",
      ["section", "method"].includes(node.text("kind")) && extra.span_ms > 0 && asTime(extra.span_ms),
    ],
    ["GPU launches", launches > 0 && formatCount(launches)],
    ["Waits for GPU", syncs > 0 && joined(formatCount(syncs), asTime(extra.sync_ms))],
    [
      "Communication",
      joined(communication("CPU", extra.cpu_comm_ms), communication(gpu, extra.cuda_comm_ms)),
    ],
  ];
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function rankFacts(store, node) {
  const { slowest, most, fastest, least } = recordOf(
    store.data.rankSpread[store.metric.device],
    node.path,
  );
  return [
    [
      "Ranks",
      most > 0 && `${asTime(least)} on rank ${fastest} to ${asTime(most)} on rank ${slowest}`,
    ],
  ];
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function spreadFacts(store, node) {
  const spread = store.spread(node.members);
  const amount = (value) => formatValue(value, store.metric.unit);
  const bars = sparkline(node.members, spread, SPREAD_BARS);
  for (const bar of bars.children) {
    bar.title = bar.dataset.path;
    bar.onclick = () => store.selectPath(bar.dataset.path);
  }
  const range = joined(
    `${amount(spread.least)} to ${amount(spread.most)}`,
    `median ${amount(spread.median)}`,
  );
  return [["Each", [range, bars]]];
}

/**
 * For a class or for folded repeats, the largest of the rows that it stands for.
 * @param {Store} store
 * @param {TreeNode} node
 */
function instanceList(store, node) {
  const { metric } = store;
  const key = store.keyOf(metric.measure);
  const magnitude = (row) => Math.abs(row.value(key)) || 0;
  const rows = store.table.instances(node).sort((a, b) => magnitude(b) - magnitude(a));
  const entry = (row) =>
    h(
      "li",
      {},
      pathLink(store, row.path),
      h("span"),
      h("span", {}, formatValue(row.value(key), metric.unit, store.data.isComparison)),
      meter(magnitude(row) / magnitude(rows[0]), metric.colour),
    );
  const shown = rows.slice(0, INSTANCES_SHOWN);
  const heading = h(
    "div",
    { class: "muted" },
    `Largest, ${shown.length} of ${formatCount(rows.length)}`,
  );
  return h("div", { class: "ranking" }, heading, h("ol", {}, shown.map(entry)));
}
