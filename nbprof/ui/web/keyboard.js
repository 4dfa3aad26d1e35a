// The tree grid's keys, after the WAI-ARIA tree grid pattern.

/**
 * Act on `key` with the cursor on line `at`. Returns the line to move to, or null if not ours.
 * @param {Store} store
 */
export function pressKey(store, key, at, pageLines) {
  const { lines } = store;
  const { node, open } = lines[at];
  const hasChildren = node.children.length > 0;
  const clamped = (line) => Math.max(0, Math.min(lines.length - 1, line));
  switch (key) {
    case "ArrowDown":
      return clamped(at + 1);
    case "ArrowUp":
      return clamped(at - 1);
    case "PageDown":
      return clamped(at + pageLines);
    case "PageUp":
      return clamped(at - pageLines);
    case "Home":
      return 0;
    case "End":
      return lines.length - 1;
    case "ArrowRight":
      if (open) return clamped(at + 1);
      if (hasChildren) store.toggle(node, true);
      return at;
    case "ArrowLeft":
      if (!open && node.parent) return lines.findIndex((line) => line.node === node.parent);
      if (open) store.toggle(node, false);
      return at;
    case "Enter":
    case " ":
      if (hasChildren) store.toggle(node);
      return at;
    default:
      return null;
  }
}
