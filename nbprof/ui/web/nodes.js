// The table as a tree of nodes. A node stands for one row, for one class, or for folded repeats.

const PEAK = /^(cpu|cuda)_peak_bytes/;

export class TreeNode {
  children = [];
  /** @type {TreeNode | null} */
  parent = null;
  /** @type {TreeNode[] | null} For folded repeats, the nodes that were merged. */
  members = null;
  #sortableName;

  /** `rows` are positions in `frame`. */
  constructor(frame, rows, name, type) {
    this.frame = frame;
    this.rows = rows;
    this.name = name;
    this.type = type;
  }

  get path() {
    return this.text("path");
  }

  /** The class or, for a layer that was replaced, both. */
  get classes() {
    const was = this.type && this.text("type_before");
    return was && was !== this.type ? `${was} → ${this.type}` : this.type;
  }

  /** Whether its work is all in the kernels of a row above, so that its own figures say nothing. */
  get isFused() {
    return this.rows.every((row) => this.frame.columns.kind?.[row] === "fused");
  }

  /** The name with its numbers padded, so that "10" sorts after "9". */
  get sortableName() {
    this.#sortableName ??= this.name.toLowerCase().replace(/\d+/g, (n) => n.padStart(9, "0"));
    return this.#sortableName;
  }

  adopt(children) {
    this.children = children;
    for (const child of children) child.parent = this;
    return this;
  }

  /** The value in a column of text: of the first row, for folded repeats. */
  text(key) {
    return key === "type" ? this.type : (this.frame.columns[key]?.[this.rows[0]] ?? "");
  }

  /** The value in a column of numbers, or NaN. Folded rows add up, apart from their peaks. */
  value(key) {
    const column = this.frame.columns[key];
    if (!column) return key.endsWith("_percent") ? this.#percent(key.slice(0, -8)) : NaN;
    if (this.rows.length === 1) return column[this.rows[0]] ?? NaN;
    // Intervals do not add up.
    if (key.includes("ratio_")) return NaN;
    if (PEAK.test(key) && key.endsWith("_delta")) return this.#peakChange(key.slice(0, -6));
    const values = this.rows.map((row) => column[row]).filter((value) => value !== null);
    if (!values.length) return NaN;
    return values.reduce(PEAK.test(key) ? (a, b) => Math.max(a, b) : (a, b) => a + b);
  }

  // The change of the highest peak, which is not the highest change of a peak.
  #peakChange(figure) {
    const measured = this.rows.some((row) => this.frame.columns[`${figure}_delta`][row] !== null);
    const side = (name) => this.value(`${figure}_${name}`) || 0;
    return measured ? side("after") - side("before") : NaN;
  }

  /** The ends of the interval in the columns `key`_low and `key`_high. */
  interval(key) {
    const [low, high] = [this.value(`${key}_low`), this.value(`${key}_high`)];
    // JSON has no infinity, so an end without a bound arrives as missing.
    return [low, low >= 0 && Number.isNaN(high) ? Infinity : high];
  }

  #percent(figure) {
    const before = this.value(`${figure}_before`);
    return before > 0 ? (100 * this.value(`${figure}_delta`)) / before : NaN;
  }

  /** From the parent up to the root. */
  ancestors() {
    const found = [];
    for (let node = this.parent; node; node = node.parent) found.push(node);
    return found;
  }

  /** This node and all below it, in tree order. */
  subtree(found = []) {
    found.push(this);
    for (const child of this.children) child.subtree(found);
    return found;
  }
}

/** One table from Python: the mean's, or one rank's. */
export class Table {
  constructor({ views, parents, rows, classes }) {
    this.views = views;
    this.frame = rows;
    this.classFrame = classes;
    const { name, type, kind, path } = rows.columns;
    this.nodes = parents.map((_, row) => {
      const label = row ? type?.[row] || kind?.[row] || "" : "";
      return new TreeNode(rows, [row], name[row] ?? "", label);
    });
    parents.forEach((parent, row) => {
      if (parent < 0) return;
      this.nodes[row].parent = this.nodes[parent];
      this.nodes[parent].children.push(this.nodes[row]);
    });
    this.root = this.nodes[0];
    this.byPath = new Map(this.nodes.map((node, row) => [path[row], node]));
    this.depths = rows.columns.depth;
    this.deepest = this.depths.reduce((a, b) => Math.max(a, b));
    this.classes = (classes.columns.type ?? []).map(
      (label, row) => new TreeNode(classes, [row], label, label),
    );
  }

  /** The rows that `node` stands for, as plain nodes: for a class, all of its modules. */
  instances(node) {
    if (node.frame === this.frame) return node.rows.map((row) => this.nodes[row]);
    return this.nodes.filter((other) => [other.type, other.text("type_before")].includes(node.type));
  }

  /** The paths of those rows and of all below them. */
  pathsWithin(node) {
    const below = this.instances(node).flatMap((instance) => instance.subtree());
    return new Set(below.map((other) => other.path));
  }
}
