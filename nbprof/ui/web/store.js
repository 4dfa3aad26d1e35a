// The explorer's state, and every way to change it. It knows nothing of the DOM.

import { featuresOf } from "./features.js";
import { flatten, search, sorter } from "./lines.js";
import { Table } from "./nodes.js";
import { folded, repeatsIn, spreadOf } from "./repeats.js";

// A run of repeats this long would fill the screen, so it starts folded.
const FOLD_AT_START = 16;

const MODULES = { key: "modules", label: "Modules", unit: "calls", help: "Rows of this class." };

export class Store {
  query = "";
  sort = null;
  byClass = false;
  rank = null;
  /** The part of the profile that the tree is narrowed to, if any. See `setPart`. */
  part = null;
  /** What the user chose in each feature, by its name. A change makes a new object. */
  choices = {};
  /** The selected node. */
  selection = null;
  /** Counts requests to scroll to the selection. */
  reveals = 0;
  /** A sentence about something that is loading or failed to. */
  status = null;
  lines = [];

  #listeners = [];
  #metricLabels = new Map();
  #mean;
  #wantedRank = null;
  #folded = null;
  /** Nodes whose repeats stay unfolded, so that a row inside can be seen. */
  #kept = new Set();
  #open = new Set();
  #openInSearch = new Set();
  #found = null;
  #spreads = new WeakMap();
  /** Whether the open rows are still the hottest path, which then follows the view. */
  #untouched = true;

  constructor(data, resources, view) {
    this.data = data;
    this.resources = resources;
    this.features = featuresOf(data);
    this.marks = new Map(data.marks);
    this.view = view;
    this.table = this.#mean = new Table(data.table);
    this.#openTo(data.depth);
    const isLong = (group) => group.length >= FOLD_AT_START;
    const opened = [...this.#open].map((row) => this.table.nodes[row]);
    this.fold =
      data.depth === null && !data.banner && opened.some((node) => repeatsIn(node).some(isLong));
    this.#changed();
  }

  subscribe(listener) {
    this.#listeners.push(listener);
  }

  get metrics() {
    return this.table.views[this.view].metrics;
  }

  /** Undefined when the view has no figures. */
  get metric() {
    const label = this.#metricLabels.get(this.view === "memory");
    return this.metrics.find((metric) => metric.label === label) ?? this.metrics[0];
  }

  get columns() {
    const columns = this.metric?.columns ?? [];
    if (!this.byClass) return columns;
    return [MODULES, ...columns.filter((column) => !["text", "interval"].includes(column.unit))];
  }

  /** The column that holds `figure`: in a comparison, its change. */
  keyOf(figure) {
    return this.data.isComparison ? `${figure}_delta` : figure;
  }

  get selectedPath() {
    return this.selection?.path || null;
  }

  /** The positions, in the table or in the by-class table, of the rows on screen. */
  rowsOnScreen() {
    const rows = [];
    for (const { node } of this.lines) for (const row of node.rows) rows.push(row);
    return rows;
  }

  isSelected(node) {
    return node.frame === this.selection?.frame && node.rows[0] === this.selection.rows[0];
  }

  /** How the metric's figure varies over a set of repeats. */
  spread(members) {
    if (!this.#spreads.has(members)) {
      const key = this.data.isComparison ? `${this.metric.measure}_after` : this.metric.measure;
      this.#spreads.set(members, spreadOf(members, key, this.table.root.value(key)));
    }
    return this.#spreads.get(members);
  }

  /** How many times the median of its repeats a row is, if that makes it an outlier. */
  outlierRatio(node) {
    if (node.members || !node.parent) return undefined;
    const row = this.table.nodes[node.rows[0]];
    const ratios = repeatsIn(row.parent).map((group) => this.spread(group).outliers.get(row));
    return ratios.find(Boolean);
  }

  setView(view) {
    if (view === this.view) return;
    this.#keepingSort(() => (this.view = view));
    if (this.#untouched && this.depth === null) this.#openTo(null);
    this.#changed();
  }

  setMetric(label) {
    this.#keepingSort(() => this.#metricLabels.set(this.view === "memory", label));
    this.#changed();
  }

  /** Sort by `column`, then the other way, then not at all. Numbers start with the largest. */
  cycleSort({ key, unit }) {
    const isText = unit === "text";
    if (this.sort?.key !== key) this.sort = { key, isText, descending: !isText };
    else if (this.sort.descending !== isText) this.sort = { key, isText, descending: isText };
    else this.sort = null;
    this.#changed();
  }

  setQuery(text) {
    this.query = text.trim().toLowerCase();
    this.#search();
    this.#changed();
  }

  /** Open the tree to `depth`, or along the hottest path for null. */
  setDepth(depth) {
    this.#openTo(depth);
    if (this.#found) this.#openInSearch = new Set(this.#open);
    this.#changed();
  }

  setFold(fold) {
    this.fold = fold;
    this.#kept.clear();
    this.#reshape();
    this.#changed();
  }

  setByClass(byClass) {
    this.byClass = byClass;
    this.sort = null;
    this.#reshape();
    this.#changed();
  }

  async setRank(rank) {
    if (rank === this.#wantedRank) return;
    this.#wantedRank = rank;
    let table = this.#mean;
    try {
      if (rank !== null) {
        this.#report(`Loading rank ${rank}, once the kernel is free…`);
        table = new Table(await this.resources.json(`rank:${rank}`));
      }
    } catch (error) {
      this.#wantedRank = this.rank;
      return this.#report(`Rank ${rank} could not be loaded: ${error.message}`);
    }
    if (rank !== this.#wantedRank) return;
    Object.assign(this, { rank, part: null, status: null });
    this.#swap(table);
  }

  /**
   * Show the figures of a part of the profile, such as some of its steps, or all again for null.
   * `part.label` names it, and `part.table` has the form of `data.table`.
   */
  setPart(part) {
    Object.assign(this, { part, rank: null, status: null });
    this.#wantedRank = null;
    this.#swap(part ? new Table(part.table) : this.#mean);
  }

  choose(name, value) {
    this.choices = { ...this.choices, [name]: value };
    this.#notify();
  }

  #swap(table) {
    const moved = [...this.#open].map((row) => table.byPath.get(this.table.nodes[row].path));
    this.#open = new Set(moved.filter(Boolean).map((node) => node.rows[0]));
    this.table = table;
    this.#spreads = new WeakMap();
    this.#kept.clear();
    this.#reshape();
    this.#changed();
  }

  toggle(node, open = !this.#isOpen(node)) {
    const rows = this.#found ? this.#openInSearch : this.#open;
    if (open) rows.add(node.rows[0]);
    else for (const row of node.rows) rows.delete(row);
    this.#untouched = false;
    this.#changed();
  }

  /** Select a node that is on screen, or nothing. */
  select(node) {
    this.selection = node;
    this.#notify();
  }

  /** Select the row at `path`, and undo whatever hides it. */
  selectPath(path) {
    const row = this.table.byPath.get(path);
    if (!row) return this.select(null);
    if (this.byClass) this.sort = null;
    this.byClass = false;
    for (const node of [row, ...row.ancestors()]) this.#kept.add(node);
    for (const node of row.ancestors()) this.#open.add(node.rows[0]);
    this.selection = row;
    this.#reshape();
    this.#layOut();
    if (!this.lines.some(({ node }) => this.isSelected(node))) {
      this.query = "";
      this.#search();
    }
    this.#untouched = false;
    this.reveals += 1;
    this.#changed();
  }

  #report(status) {
    this.status = status;
    this.#notify();
  }

  // The sort stays with its heading: Self on the CPU becomes Self on CUDA.
  #keepingSort(change) {
    const label = this.columns.find(({ key }) => key === this.sort?.key)?.label;
    change();
    this.#spreads = new WeakMap();
    if (!label) return;
    const column = this.columns.find((other) => other.label === label);
    this.sort = column ? { ...this.sort, key: column.key } : null;
  }

  #openTo(depth) {
    const { depths, nodes, views } = this.table;
    this.#open = new Set(depth === null ? views[this.view].hotPath : []);
    depths.forEach((level, row) => {
      if (level < (depth ?? 0) && nodes[row].children.length) this.#open.add(row);
    });
    this.depth = depth;
    this.#untouched = true;
  }

  /** Whether rows were opened or closed since `depth` was chosen. */
  get isCustom() {
    return !this.#untouched;
  }

  #isOpen(node) {
    const rows = this.#found ? this.#openInSearch : this.#open;
    return node.members ? node.rows.some((row) => rows.has(row)) : rows.has(node.rows[0]);
  }

  #roots() {
    if (this.byClass) return this.table.classes;
    if (!this.fold) return [this.table.root];
    return [(this.#folded ??= folded(this.table.root, this.#kept))];
  }

  // The nodes are about to be different ones, so find the selection among them again.
  #reshape() {
    this.#folded = null;
    const { selection, table } = this;
    if (this.byClass) {
      this.selection = table.classes.find((node) => node.type === selection?.type) ?? null;
    } else {
      const row = table.byPath.get(selection?.path);
      const holds = (node) => node.rows.includes(row.rows[0]);
      this.selection = (row && this.fold ? this.#roots()[0].subtree().find(holds) : row) ?? null;
    }
    this.#search();
  }

  #search() {
    this.#found = this.query ? search(this.#roots(), this.query) : null;
    this.#openInSearch = new Set();
    this.#found?.leading.forEach((leads, row) => leads && this.#openInSearch.add(row));
  }

  #layOut() {
    const byMeasure = this.metric && { key: this.keyOf(this.metric.measure), descending: true };
    this.lines = flatten(this.#roots(), {
      isOpen: (node) => this.#isOpen(node),
      order: sorter(this.sort ?? (this.byClass ? byMeasure : null)),
      found: this.#found,
    });
  }

  #changed() {
    this.#layOut();
    this.#notify();
  }

  #notify() {
    for (const listener of this.#listeners) listener();
  }
}
