// The cells of one line of the tree.

import { h, pathLink } from "./dom.js";
import { formatCount, formatInterval, formatValue } from "./format.js";

export const INDENT = 14;
const SPARK_BARS = 32;
// Times and memory, but for those before a change. `ViewModel.cells` has the same rule.
const IS_COST = /^(cpu|cuda)_(?!.*_before$)/;

export const SPREAD_COLUMN = {
  key: "spread",
  label: "Each",
  unit: "spread",
  help: "Folded repeats one by one, in order, and their median. An outlier beyond noise is red.",
  spare: 2,
};

const times = (ratio) => `${ratio.toFixed(ratio < 9.95 ? 1 : 0)}×`;
const cell = (name, title, ...children) =>
  h("div", { role: "gridcell", class: `cell ${name}`, title }, children);

/**
 * `whole` is the figure that fills a bar, and `squeeze` narrows the indent of a deep tree.
 * @param {Store} store
 */
export function rowCells(store, line, columns, whole, squeeze) {
  const { node } = line;
  return [
    nameCell(store, line, squeeze),
    columns.map((column) => valueCell(store, node, column)),
    node.isFused
      ? cell("bar", null)
      : (store.data.isComparison ? changeBar : shareBar)(store, node, whole),
  ];
}

/** @param {Store} store */
function nameCell(store, { node, level, open }, squeeze) {
  const label = open ? "Collapse" : "Expand";
  const twisty = node.children.length
    ? h("button", { class: "twisty", type: "button", tabindex: -1, "aria-label": label })
    : h("span", { class: "leaf" });
  const name = cell(
    "name",
    node.path || node.name,
    twisty,
    h("span", { class: "label" }, node.name),
  );
  name.style.paddingLeft = `${level * INDENT * squeeze}px`;
  name.append(...store.features.flatMap((feature) => feature.marks?.(store, node) ?? []));
  if (node.members) {
    const title = "The sum of this many repeats";
    name.append(h("span", { class: "badge", title }, `×${formatCount(node.members.length)}`));
  }
  const found = badges(store, node).filter(Boolean);
  if (found.length) name.append(h("span", { class: "badges" }, found));
  return name;
}

/**
 * This view's marks on a row or, for folded repeats, one of each that any of them has.
 * @param {Store} store
 * @param {TreeNode} node
 */
export function marksOf(store, node) {
  const marks = (node.members ?? [node])
    .flatMap(({ path }) => store.marks.get(path) ?? [])
    .filter(({ view }) => !view || view === store.view);
  const distinct = [...new Map(marks.map((mark) => [mark.text, mark])).values()];
  return distinct.sort((a, b) => (b.alert ? 1 : 0) - (a.alert ? 1 : 0));
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function badges(store, node) {
  const failed = node.path && node.path === store.data.banner?.path;
  const kind = node.text("kind");
  return [
    failed && h("span", { class: "badge alert" }, "stopped here"),
    kind === "scripted" && h("span", { class: "badge" }, kind),
    ...marksOf(store, node).map(({ text, help, alert }) =>
      h("span", { class: alert ? "badge alert" : "badge", title: help }, text),
    ),
    outlierBadge(store, node),
  ];
}

/**
 * On an outlier, or on the outermost folded row that holds one.
 * @param {Store} store
 * @param {TreeNode} node
 */
function outlierBadge(store, node) {
  const [worst] = node.members && !node.parent?.members ? store.spread(node.members).outliers : [];
  const [row, outlier] = worst ?? [null, store.outlier(node)];
  if (!outlier) return null;
  const ratio = times(outlier.ratio);
  const content = row ? pathLink(store, row.path, `${row.name}: ${ratio}`) : `${ratio} median`;
  if (row) content.tabIndex = -1;
  const title = outlier.isCertain
    ? "Against its repeats"
    : "Against its repeats, in one run. This may be noise: --repeat tells.";
  return h("span", { class: outlier.isCertain ? "badge alert" : "badge", title }, content);
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function valueCell(store, node, { key, unit, signed }) {
  if (unit === "spread") return spreadCell(store, node);
  if (key.endsWith("status")) {
    const statuses = new Set((node.members ?? [node]).map((member) => member.text(key)));
    const status = statuses.size > 1 ? "mixed" : node.text(key);
    return cell(`text status-${status}`, null, status);
  }
  if (unit === "interval") return cell("number muted", null, formatInterval(...node.interval(key)));
  if (key === "type") return cell("text muted", node.classes, node.classes);
  const value = node.isFused && IS_COST.test(key) ? NaN : node.value(key);
  return cell(value ? "number" : "number faint", null, formatValue(value, unit, signed));
}

/**
 * @param {Store} store
 * @param {TreeNode} node
 */
function spreadCell(store, node) {
  if (!node.members || node.isFused) return cell("spread", null);
  const spread = store.spread(node.members);
  const [least, middle, most] = [spread.least, spread.median, spread.most].map((value) =>
    formatValue(value, store.metric.unit),
  );
  const title = `From ${least} to ${most}, median ${middle}`;
  return cell("spread", title, sparkline(node.members, spread, SPARK_BARS), middle);
}

/** One bar for each repeat or, past `limit`, for the largest of each stretch of them. */
export function sparkline(members, { values, most, outliers }, limit) {
  const step = Math.ceil(members.length / limit);
  const bars = [];
  for (let start = 0; start < members.length; start += step) {
    let at = start;
    for (let next = start; next < start + step; next++) if (values[next] > values[at]) at = next;
    const style = `height:${(100 * values[at]) / most || 0}%`;
    const name = outliers.get(members[at])?.isCertain ? "outlier" : "";
    bars.push(h("span", { class: name, style, "data-path": members[at].path }));
  }
  return h("span", { class: "spark" }, bars);
}

function piece(name, share, style = "") {
  return share > 0 && h("span", { class: name, style: `width:${100 * share}%;${style}` });
}

function shareBar({ metric }, node, whole) {
  const total = node.value(metric.measure);
  const [forward, backward] = metric.parts.map((key) => node.value(key));
  const isSplit = backward >= 0;
  const pieces = isSplit
    ? [piece("forward", (total - backward) / whole), piece("backward", backward / whole)]
    : piece("whole", total / whole, `background:${metric.colour}`);
  const title = isSplit
    ? `forward ${formatValue(forward, "ms")}, backward ${formatValue(backward, "ms")}`
    : formatValue(total, metric.unit);
  const percent = formatValue((100 * total) / whole, "percent");
  const share = h("span", { class: total ? "share" : "share faint" }, percent);
  return cell("bar", title, h("span", { class: "track" }, pieces), share);
}

/** The interval of the change, on the scale of the bar. An end beyond the track has no cap. */
function whisker(metric, node, whole) {
  const column = metric.columns.find(({ unit }) => unit === "interval");
  const before = node.value(`${metric.measure}_before`);
  const ends = column && node.interval(column.key).map((ratio) => (before * (ratio - 1)) / whole);
  if (!ends || ends.some(Number.isNaN)) return null;
  const [left, right] = ends.map((end) => 50 + 50 * Math.max(-1, Math.min(1, end)));
  const open = `${ends[0] < -1 ? " open-left" : ""}${ends[1] > 1 ? " open-right" : ""}`;
  return h("span", { class: `whisker${open}`, style: `left:${left}%;right:${100 - right}%` });
}

function changeBar({ metric, data }, node, whole) {
  if (data.banner) return cell("bar", null);
  const change = node.value(`${metric.measure}_delta`);
  const share = Math.min(1, Math.abs(change) / whole) / 2;
  // A change in time that the repeats do not bear out is drawn pale.
  const range = whisker(metric, node, whole);
  const doubted = range ? ["same", "unknown"] : ["same"];
  const status = metric.columns.find(({ key }) => key.endsWith("status"));
  const isPale = status && !node.members && doubted.includes(node.text(status.key));
  const pale = isPale ? " pale" : "";
  const bar =
    change < 0
      ? piece(`better${pale}`, share, `margin-left:${50 - 100 * share}%`)
      : piece(`worse${pale}`, share, "margin-left:50%");
  const title = formatValue(change, metric.unit, true);
  return cell("bar", title, h("span", { class: "track diverging" }, bar, range));
}
