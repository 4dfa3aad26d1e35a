// The explorer's state, and every way to change it. It knows nothing of the DOM.

import { featuresOf } from "./features.js";
import { flatten, search, sorter } from "./lines.js";
import { Table } from "./nodes.js";
import { folded, matchedApart, repeatsIn, spreadOf } from "./repeats.js";

// A run of repeats this long would fill the screen, so it starts folded.
const FOLD_AT_START = 16;

const MODULES = { key: "modules", label: "Modules", unit: "calls", help: "Rows of this class." };

// The sort stays with its heading: Self on the CPU becomes Self on CUDA, or Self at peak.
const headingOf = ({ key, label, unit }) => (unit === "text" ? key : label.replace(/^Self .*/, "Self"));

export class Store {
  query = "";
  byClass = false;
  /** @type {number | null} */
  rank = null;
  /** @type {any} The part of the profile that the tree is narrowed to, if any. See `setPart`. */
  part = null;
  /**
   * What the user chose in each feature, by its name. A change makes a new object.
   * @type {Record<string, any>}
   */
  choices = {};
  /** @type {TreeNode | null} The selected node. */
  selection = null;
  /**
   * The node that Top rows ranks within: the selection, unless that came from the ranking.
   * @type {TreeNode | null}
   */
  scope = null;
  /** Counts requests to scroll to the selection. */
  reveals = 0;
  /** @type {string | null} A sentence about something that is loading or failed to. */
  status = null;
  lines = [];

  #listeners = [];
  #metricLabels = new Map();
  #mean;
  /** @type {number | null} */
  #wantedRank = null;
  #roots;
  /** @type {TreeNode | null} */
  #folded = null;
  /**
   * The one row that the user selected, which `selection` may only hold while it is folded.
   * @type {string | null}
   */
  #chosenPath = null;
  /**
   * The heading to sort by, kept while the columns on screen lack it.
   * @type {{ heading: string, isText: boolean, descending: boolean } | null}
   */
  #wantedSort = null;
  #open = new Set();
  #openInSearch = new Set();
  /** @type {ReturnType<typeof search> | null} */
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
    this.#reshape();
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

  get sort() {
    const wanted = this.#wantedSort;
    if (!wanted) return null;
    const column = this.columns.find((other) => headingOf(other) === wanted.heading);
    const key = wanted.heading === "name" ? "name" : column?.key;
    return key ? { ...wanted, key } : null;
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
    return node.frame === this.selection?.frame && node.rows[0] === this.selection?.rows[0];
  }

  /** How the metric's figure varies over a set of repeats. */
  spread(members) {
    if (!this.#spreads.has(members)) {
      const { measure, view } = this.metric;
      const key = this.data.isComparison ? `${measure}_after` : measure;
      // Bytes are exact, and a GPU times its own kernels. The host's time needs repeats.
      const noise = (row) => row.value(`${view}_ms_std`);
      const doubt = view === "cpu" ? noise : (row) => noise(row) || 0;
      this.#spreads.set(members, spreadOf(members, key, this.table.root.value(key), doubt));
    }
    return this.#spreads.get(members);
  }

  /** How a row stands out from its repeats, if it does. */
  outlier(node) {
    if (node.members || !node.parent) return undefined;
    const row = this.table.nodes[node.rows[0]];
    const found = repeatsIn(row.parent).map((group) => this.spread(group).outliers.get(row));
    return found.find(Boolean);
  }

  setView(view) {
    if (view === this.view) return;
    this.view = view;
    this.#spreads = new WeakMap();
    if (this.#untouched && this.depth === null) this.#openTo(null);
    this.#changed();
  }

  setMetric(label) {
    this.#metricLabels.set(this.view === "memory", label);
    this.#spreads = new WeakMap();
    this.#changed();
  }

  /** Sort by `column`, then the other way, then not at all. Numbers start with the largest. */
  cycleSort(column) {
    const [heading, isText, now] = [headingOf(column), column.unit === "text", this.sort];
    const isNew = !now || now.heading !== heading;
    if (isNew) this.#wantedSort = { heading, isText, descending: !isText };
    else if (now.descending !== isText) this.#wantedSort = { ...now, descending: isText };
    else this.#wantedSort = null;
    this.#changed();
  }

  /** Once the filter is cleared, the selected row stays in sight. */
  setQuery(text) {
    this.query = text.trim().toLowerCase();
    this.#reshape();
    if (!this.query && this.selection) this.#uncover();
    this.#changed();
  }

  /** Open the tree to `depth`, or along the hottest path for null. A filter's matches stay. */
  setDepth(depth) {
    this.#openTo(depth);
    this.#openToMatches();
    if (this.#found && depth !== null) for (const row of this.#open) this.#openInSearch.add(row);
    this.#changed();
  }

  setFold(fold) {
    this.fold = fold;
    this.#reshape();
    if (this.selection?.members) this.#chosenPath = null;
    this.#changed();
  }

  setByClass(byClass) {
    this.byClass = byClass;
    this.#reshape();
    if (this.selection && !this.query) this.#uncover();
    this.#changed();
  }

  async setRank(rank) {
    if (rank === this.#wantedRank) return;
    this.#wantedRank = rank;
    let table = this.#mean;
    try {
      if (rank !== null) {
        this.report(`Rank ${rank}: ${this.resources.waiting}`);
        table = new Table(await this.resources.json(`rank:${rank}`));
      }
    } catch (error) {
      this.#wantedRank = this.rank;
      return this.report(`Rank ${rank} could not be loaded. ${error.message}`);
    }
    if (rank !== this.#wantedRank) return;
    Object.assign(this, { rank, part: null, status: null });
    this.#swap(table);
  }

  /**
   * Show the figures of a part of the profile, such as some of its steps, or all again for null.
   * `part.label` names it, and its `table`, `ops` and `marks` have the form of those in `data`.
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
    // A section's mark is a figure of the whole run.
    const lasting = this.data.marks.filter(
      ([path]) => table === this.#mean || table.byPath.get(path)?.text("kind") !== "section",
    );
    this.marks = new Map([...lasting, ...(this.part?.marks ?? [])]);
    this.#spreads = new WeakMap();
    this.#folded = null;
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
    this.selection = this.scope = node;
    this.#chosenPath = (!node?.members && node?.path) || null;
    this.#notify();
  }

  /** Select the row at `path`, and undo whatever hides it. */
  selectPath(path, { keepScope = false } = {}) {
    if (!this.table.byPath.has(path)) return this.select(null);
    const { scope } = this;
    this.byClass = false;
    this.#chosenPath = path;
    this.#reshape();
    this.#uncover();
    if (this.query) this.#layOut();
    if (this.query && !this.lines.some(({ node }) => this.isSelected(node))) {
      this.query = "";
      this.#reshape();
      this.#uncover();
    }
    this.scope = keepScope ? scope : this.selection;
    this.#changed();
  }

  // Open the way to the selection. One of several repeats can only be seen unfolded.
  #uncover() {
    if (this.#chosenPath && this.selection?.members) {
      this.fold = false;
      this.#reshape();
    }
    for (const node of this.selection?.ancestors() ?? []) {
      if (!this.#open.has(node.rows[0])) this.#untouched = false;
      this.#open.add(node.rows[0]);
    }
    this.reveals += 1;
  }

  /** Show a sentence about something that is loading or failed to. */
  report(status) {
    this.status = status;
    this.#notify();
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

  // The nodes may be about to be different ones, so find the selection among them again.
  #reshape() {
    const { selection, table, query } = this;
    this.#roots = this.byClass ? table.classes : [table.root];
    this.#found = query ? search(this.#roots, query) : null;
    if (this.fold && !this.byClass) {
      this.#folded ??= folded(table.root, new Set());
      // A sum over repeats would not be the figure of the few that the filter matches.
      const apart = this.#found && matchedApart(this.#folded, this.#found.matches);
      this.#roots = [apart?.size ? folded(table.root, apart) : this.#folded];
      this.#found &&= search(this.#roots, query);
    }
    this.#openToMatches();

    if (this.byClass) {
      this.selection = table.classes.find((node) => node.type === selection?.type) ?? null;
    } else {
      const row = table.byPath.get(this.#chosenPath ?? selection?.path);
      const holds = (node) => node.rows.includes(row.rows[0]);
      this.selection = (row && this.fold ? this.#roots[0].subtree().find(holds) : row) ?? null;
    }
    if (this.selection !== selection || this.scope?.frame !== table.frame) this.scope = this.selection;
  }

  #openToMatches() {
    this.#openInSearch = new Set();
    this.#found?.leading.forEach((leads, row) => leads && this.#openInSearch.add(row));
  }

  #layOut() {
    const byMeasure = this.metric && { key: this.keyOf(this.metric.measure), descending: true };
    this.lines = flatten(this.metric ? this.#roots : [], {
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
