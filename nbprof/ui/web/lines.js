// From a tree and the user's choices to the flat list of lines on screen.

/** A function that orders siblings by `sort`, with missing values last in either direction. */
export function sorter(sort) {
  if (!sort) return (nodes) => nodes;
  const keyOf = (node) => {
    if (sort.key === "name") return node.sortableName;
    return sort.isText ? node.text(sort.key).toLowerCase() : node.value(sort.key);
  };
  const direction = sort.descending ? -1 : 1;
  return (nodes) => {
    if (nodes.length < 2) return nodes;
    const keyed = nodes.map((node) => ({ node, key: keyOf(node) }));
    const known = keyed.filter(({ key }) => !Number.isNaN(key));
    known.sort((a, b) => (a.key < b.key ? -direction : a.key > b.key ? direction : 0));
    return [...known, ...keyed.filter(({ key }) => Number.isNaN(key))].map(({ node }) => node);
  };
}

/** The nodes whose name or class contains `query`, and those that lead to them. */
export function search(roots, query) {
  const matches = new Set();
  const leading = new Set();
  const has = (text) => text.toLowerCase().includes(query);
  // A dotted query such as "0.attn" spans names. It matches the row in which it ends.
  const endsHere = (node) => query.includes(".") && has(node.path) && !has(node.parent?.path ?? "");
  const named = (node) => has(node.name) || endsHere(node);
  const visit = (node) => {
    if (has(node.type) || named(node) || node.members?.some(named)) matches.add(node);
    for (const child of node.children) if (visit(child)) leading.add(node);
    return matches.has(node) || leading.has(node);
  };
  roots.forEach(visit);
  return { matches, leading };
}

/** Lines for `roots` and the children of each open node. `found` is a result of `search`. */
export function flatten(roots, { isOpen, order, found }) {
  const lines = [];
  const wanted = (node) => found.matches.has(node) || found.leading.has(node);
  const add = (siblings, level, filtered) => {
    const shown = order(filtered ? siblings.filter(wanted) : siblings);
    shown.forEach((node, at) => {
      const open = node.children.length > 0 && isOpen(node);
      const dimmed = filtered && !found.matches.has(node);
      lines.push({ node, level, open, dimmed, place: at + 1, among: shown.length });
      // A match with no match below it opens to all of its children.
      if (open) add(node.children, level + 1, filtered && found.leading.has(node));
    });
  };
  add(roots, 0, Boolean(found));
  return lines;
}
