// The icicle and the top rows, drawn from the rows in the browser so that they follow every choice
// at once. They match nbprof/ui/charts/of_rows.py, and a test holds the two together.

import { axisUnit, formatCount, formatValue } from "./format.js";

const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", $: "&#36;" };
export const plain = (text) => text.replace(/[&<>$]/g, (char) => ENTITIES[char]);
const outOf = (shown, all) =>
  `the largest ${formatCount(shown.length)} of ${formatCount(all.length)} rows`;

/** @param {Store} store */
function figure(store, title, trace, layout) {
  const base = store.data.chartStyle.layout;
  return {
    data: [trace],
    layout: { ...base, title: { ...base.title, text: plain(title) }, ...layout },
  };
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function amountOf(store, node, figure) {
  return formatValue(node.value(store.keyOf(figure)), store.metric.unit, store.data.isComparison);
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function hoverOf(store, node) {
  const [total, own] = [store.metric.measure, store.metric.own].map((m) => amountOf(store, node, m));
  return `<b>${plain(node.path)}</b><br>${plain(node.type)}<br>total ${total}, self ${own}`;
}

/** The selected row or, for one with no children, its parent. Folded repeats give theirs. */
function focusOf(table, selection) {
  let node = selection?.path ? selection : table.root;
  while (node.parent && (node.members || !node.children.length)) node = node.parent;
  return table.nodes[node.rows[0]];
}

// A comparison draws the larger of before and after. Every row must cover its children.
function areas({ table, metric, data }) {
  const sides = data.isComparison ? ["_before", "_after"] : [""];
  const sizes = new Map();
  for (const node of table.nodes.toReversed()) {
    const below = node.children.reduce((sum, child) => sum + sizes.get(child), 0);
    sizes.set(node, Math.max(below, ...sides.map((side) => node.value(metric.measure + side) || 0)));
  }
  return sizes;
}

function icicleMarker({ metric, data }, nodes) {
  const { changeScale, changeRange, otherClasses } = data.chartStyle;
  if (!data.isComparison) {
    const palette = new Map(metric.classColours);
    return { colors: nodes.map((node) => palette.get(node.type) ?? otherClasses) };
  }
  const change = (node) =>
    node.value(`${metric.measure}_percent`) ||
    100 * Math.sign(node.value(`${metric.measure}_delta`) || 0);
  return {
    colors: nodes.map(change),
    colorscale: changeScale,
    cmin: -changeRange,
    cmax: changeRange,
    colorbar: { thickness: 8, ticksuffix: "%", outlinewidth: 0 },
  };
}

/**
 * A figure, or a sentence that says why there is none.
 * @param {Store} store
 */
export function icicleFigure(store, { color: foreground, backgroundColor: background }) {
  const { metric, data } = store;
  const { icicleRows, icicleLevels, ink } = data.chartStyle;
  const [focus, sizes] = [focusOf(store.table, store.selection), areas(store)];
  const within = focus.subtree().filter((node) => sizes.get(node) > 0);
  if (!within.length) return `${focus.path} has no ${metric.title}.`;
  const largest = new Set(
    within.toSorted((a, b) => sizes.get(b) - sizes.get(a)).slice(0, icicleRows),
  );
  const drawn = within.filter((node) => largest.has(node));
  const nodes = [...focus.ancestors().reverse(), ...drawn];

  const selected = new Set(store.selection ? store.table.instances(store.selection) : []);
  const line = {
    color: nodes.map((node) => (selected.has(node) ? foreground : background)),
    // A list of widths would break plotly's path bar.
    width: 1,
  };
  const trace = {
    type: "icicle",
    ids: nodes.map((node) => node.path),
    customdata: nodes.map((node) => node.path),
    parents: nodes.map((node) => node.parent?.path ?? ""),
    labels: nodes.map((node) => plain(node.name)),
    values: nodes.map((node) => sizes.get(node)),
    text: nodes.map((node) => amountOf(store, node, metric.measure)),
    hovertext: nodes.map((node) => hoverOf(store, node)),
    hoverinfo: "text",
    textinfo: "label+text",
    textfont: { color: ink },
    marker: { ...icicleMarker(store, nodes), line },
    leaf: { opacity: 1 },
    pathbar: { thickness: 18, textfont: { color: ink, size: 11 } },
    branchvalues: "total",
    level: focus.path,
    maxdepth: icicleLevels,
    sort: false,
    tiling: { orientation: "v" },
  };
  let title = `${data.isComparison ? "Change in " : ""}${metric.title} of ${focus.path}`;
  if (drawn.length < within.length) title += `: ${outOf(drawn, within)}`;
  const margin = { ...data.chartStyle.layout.margin, t: focus.parent ? 48 : 28 };
  return figure(store, title, trace, { margin, uniformtext: { minsize: 10, mode: "hide" } });
}

/** @param {Store} store */
export function topFigure(store, { color, width }) {
  const { metric, data, table, scope: selection } = store;
  const { topRows, amountRoom, named } = data.chartStyle;
  const labelLength = Math.min(data.chartStyle.labelLength, Math.floor(parseFloat(width) / 16));
  const focus = focusOf(table, selection);
  const own = (node) => node.value(store.keyOf(metric.own)) || 0;
  // A class or folded repeats stand for rows all over the tree.
  const scattered =
    selection && (selection.members || !selection.path) && table.pathsWithin(selection);
  const within = (
    scattered ? table.nodes.filter(({ path }) => scattered.has(path)) : focus.subtree()
  ).filter(own);
  const scope = scattered ? selection.name : focus.path;
  const what = `${data.isComparison ? "Change in self" : "Self"} ${metric.title} in ${scope}`;
  if (!within.length) return `${what}: nothing to draw.`;
  const nodes = within.toSorted((a, b) => Math.abs(own(b)) - Math.abs(own(a))).slice(0, topRows);

  const [, size] = axisUnit(metric.unit, Math.abs(own(nodes[0])));
  const colourOf = (node) =>
    data.isComparison ? named[own(node) > 0 ? "worse" : "better"] : metric.colour;
  const tail = (path) => (path.length <= labelLength ? path : `…${path.slice(1 - labelLength)}`);
  const trace = {
    type: "bar",
    orientation: "h",
    x: nodes.map((node) => own(node) / size),
    y: [...nodes.keys()],
    customdata: nodes.map((node) => node.path),
    text: nodes.map((node) => amountOf(store, node, metric.own)),
    hovertext: nodes.map((node) => hoverOf(store, node)),
    hoverinfo: "text",
    marker: { color: nodes.map(colourOf) },
    textposition: "outside",
    cliponaxis: false,
    constraintext: "none",
    unselected: { marker: { opacity: 0.4 }, textfont: { color } },
  };
  const [low, high] = [Math.min(0, ...trace.x), Math.max(0, ...trace.x)];
  const room = amountRoom * (high - low) * (low && high ? 2 : 1);
  return figure(store, `${what}: ${outOf(nodes, within)}`, trace, {
    xaxis: { range: [low && low - room, high && high + room], visible: false, fixedrange: true },
    yaxis: {
      tickvals: trace.y,
      ticktext: nodes.map((node) => plain(tail(node.path))),
      range: [Math.max(nodes.length, 6) - 0.5, -0.5],
      fixedrange: true,
      automargin: true,
      showgrid: false,
      zeroline: false,
    },
    // A short bar is as easy to hit as a long one.
    hovermode: "y",
    hoverdistance: -1,
  });
}
