// From a tree and the user's choices to the flat list of lines on screen.

/** A function that orders siblings by `sort`, with missing values last in either direction. */
export function sorter(sort) {
  if (!sort) return (nodes) => nodes;
  const keyOf = (node) => {
    if (sort.key === "name") return node.sortableName;
    if (sort.key.endsWith("_ratio")) return node.interval(sort.key)[0];
    return sort.isText ? node.text(sort.key).toLowerCase() : node.value(sort.key);
  };
  const direction = sort.descending ? -1 : 1;
  // A missing value is unequal to itself.
  const compare = ({ key: a }, { key: b }) =>
    a < b ? -direction : a > b ? direction : Number(a !== a) - Number(b !== b);
  return (nodes) =>
    nodes
      .map((node) => ({ node, key: keyOf(node) }))
      .sort(compare)
      .map(({ node }) => node);
}

/**
 * Flags for the nodes whose name or class contains `query`, and for those that lead to them. A
 * node's flag is at its first row.
 */
export function search(roots, query) {
  const size = roots[0]?.frame.size ?? 0;
  const [matches, leading] = [new Uint8Array(size), new Uint8Array(size)];
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  const has = (text) => pattern.test(text);
  const isDotted = query.includes(".");
  // A dotted query such as "0.attn" spans names. It matches the row in which it ends.
  const endsHere = (node) => isDotted && has(node.path) && !has(node.parent?.path ?? "");
  const named = (node) => has(node.name) || endsHere(node);
  const visit = (node) => {
    let leads = false;
    for (const child of node.children) leads = visit(child) || leads;
    if (leads) leading[node.rows[0]] = 1;
    const isMatch = has(node.classes) || named(node) || node.members?.some(named);
    if (isMatch) matches[node.rows[0]] = 1;
    return isMatch || leads;
  };
  roots.forEach(visit);
  return { matches, leading };
}

/** Lines for `roots` and the children of each open node. `found` is a result of `search`. */
export function flatten(roots, { isOpen, order, found }) {
  const lines = [];
  const wanted = (node) => found.matches[node.rows[0]] || found.leading[node.rows[0]];
  const add = (siblings, level, filtered) => {
    const shown = order(filtered ? siblings.filter(wanted) : siblings);
    shown.forEach((node, at) => {
      const open = node.children.length > 0 && isOpen(node);
      const dimmed = filtered && !found.matches[node.rows[0]];
      lines.push({ node, level, open, dimmed, place: at + 1, among: shown.length });
      // A match with no match below it opens to all of its children.
      if (open) add(node.children, level + 1, filtered && found.leading[node.rows[0]]);
    });
  };
  add(roots, 0, Boolean(found));
  return lines;
}
