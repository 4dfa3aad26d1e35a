// Repeated siblings, such as decoder layers: finding them, their outliers, and folding them.

import { TreeNode } from "./nodes.js";

const FEWEST_REPEATS = 3;
// An outlier is this many times the median, this many median deviations above it, and matters.
const OUTLIER_RATIO = 1.25;
const OUTLIER_DEVIATIONS = 5;
const OUTLIER_SHARE = 0.002;
// Where noise cannot be told apart, only a gross one is pointed out, and not as certain.
const GROSS_RATIO = 2;
const GROSS_SHARE = 0.02;

const stem = (name) => name.replace(/\d+/g, "");
const repeatGroups = new WeakMap();

function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return [...groups.values()];
}

// Siblings repeat when only a number in the name tells them apart. Parameters show that two are
// the same size; for modules with none, the input's shape does.
function likeness(node) {
  const params = node.value("params") || node.value("params_after") || node.value("params_before");
  return `${stem(node.name)}\n${node.classes}\n${params || node.text("input_shapes")}`;
}

/** The sets of repeats among the children of `node`. */
export function repeatsIn(node) {
  if (node.children.length < FEWEST_REPEATS) return [];
  if (!repeatGroups.has(node)) {
    const groups = groupedBy(node.children, likeness);
    repeatGroups.set(
      node,
      groups.filter((group) => group.length >= FEWEST_REPEATS),
    );
  }
  return repeatGroups.get(node);
}

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/**
 * How the column `key` varies over `members`. `outliers` maps each to its `ratio` to the median, and
 * whether it `isCertain`. `doubt(member)` is how far its figure may be off, or NaN if unknown.
 */
export function spreadOf(members, key, whole, doubt) {
  const values = members.map((member) => member.value(key));
  const known = values.filter(Number.isFinite);
  const middle = median(known);
  const deviation = median(known.map((value) => Math.abs(value - middle)));
  const threshold = Math.max(
    OUTLIER_RATIO * middle,
    middle + OUTLIER_DEVIATIONS * deviation,
    middle + OUTLIER_SHARE * whole,
  );
  const gross = Math.max(threshold, GROSS_RATIO * middle, middle + GROSS_SHARE * whole);
  const outliers = [];
  members.forEach((member, at) => {
    const isCertain = values[at] - doubt(member) > threshold;
    const isGross = Number.isNaN(doubt(member)) && values[at] >= gross;
    const ratio = values[at] / middle;
    if (middle > 0 && (isCertain || isGross)) outliers.push([member, { ratio, isCertain }]);
  });
  outliers.sort((a, b) => b[1].ratio - a[1].ratio);
  return {
    values,
    median: middle,
    least: known.reduce((a, b) => Math.min(a, b), Infinity),
    most: known.reduce((a, b) => Math.max(a, b), -Infinity),
    outliers: new Map(outliers),
  };
}

/** A copy of the tree with each set of repeats as one node, except those holding a `kept` node. */
export function folded(node, kept) {
  const copy = new TreeNode(node.frame, node.rows, node.name, node.type);
  copy.members = node.members;
  const groupOf = new Map();
  for (const group of repeatsIn(node)) {
    if (group.some((member) => kept.has(member))) continue;
    for (const member of group) groupOf.set(member, group);
  }
  const children = node.children
    .filter((child) => !groupOf.has(child) || groupOf.get(child)[0] === child)
    .map((child) => (groupOf.has(child) ? merged(groupOf.get(child)) : child));
  return copy.adopt(children.map((child) => folded(child, kept)));
}

/** The rows that match while some of the repeats folded with them do not, and their ancestors. */
export function matchedApart(foldedRoot, matches) {
  const apart = new Set();
  for (const { members } of foldedRoot.subtree()) {
    const matching = members?.filter((member) => matches[member.rows[0]]);
    if (!matching || matching.length === members.length) continue;
    for (let node of matching) for (; node && !apart.has(node); node = node.parent) apart.add(node);
  }
  return apart;
}

// Children pair up by their place among those of the same kind, because a trace numbers its
// modules across the whole model: "Linear_0" in one layer is "Linear_4" in the next.
function merged(nodes) {
  const [first, last] = [nodes[0], nodes.at(-1)];
  const name = first.name === last.name ? first.name : rangeName(first.name, last.name);
  const node = new TreeNode(
    first.frame,
    nodes.flatMap((one) => one.rows),
    name,
    first.type,
  );
  node.members = nodes.flatMap((one) => one.members ?? [one]);
  const placed = nodes.flatMap((one) => {
    const counts = new Map();
    return one.children.map((child) => {
      const kind = `${stem(child.name)}\n${child.classes}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return { child, place: `${kind}\n${counts.get(kind)}` };
    });
  });
  const pairs = groupedBy(placed, ({ place }) => place);
  return node.adopt(pairs.map((pair) => merged(pair.map(({ child }) => child))));
}

function rangeName(first, last) {
  return `${first.split("…")[0]}…${last.match(/\d+$/)?.[0] ?? last}`;
}
