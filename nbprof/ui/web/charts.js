// The chart below the tree. It follows the view and the selection, and a click in it selects.

import { fill, h, watch } from "./dom.js";
import { TABS } from "./tabs.js";

// Where JupyterLab, VS Code, marimo and Colab name their theme.
const THEME_ATTRIBUTES = ["data-jp-theme-name", "data-vscode-theme-name", "data-theme", "theme"];
const PLOTLY_CONFIG = { displayModeBar: false, typesetMath: false, showTips: false, doubleClick: false };

// After this long, a chart says what it is waiting for.
const PATIENCE_MS = 1500;
// In a narrower chart, the legend goes on a line below the title.
const TITLE_AND_LEGEND = 720;

export class Charts {
  #store;
  /** @type {Tab | null} The open tab, if any. */
  #tab = null;
  #tabs = h("div", { class: "tabs", role: "tablist", "aria-label": "Charts" });
  #caveat = h("span", { class: "muted" });
  #buttons;
  #message = h("div", { class: "status", role: "status" });
  #plot = h("div", { class: "plot" });
  #panel = h("div", { class: "panel" });
  #resets = 0;
  /** @type {any} */
  #plotly = null;
  #width = 0;
  #turns = 0;
  #sizeObserver = new ResizeObserver(() => this.#resized());
  #themeObserver = new MutationObserver(() => this.#refresh());
  #scheme = matchMedia("(prefers-color-scheme: dark)");
  #onScheme = () => this.#refresh();

  /** @param {Store} store */
  constructor(store, kind) {
    this.#store = store;
    const added = store.features.flatMap((feature) => feature.tabs ?? []);
    const tabs = [...TABS, ...added].filter((tab) => tab.isOffered?.(store) ?? true);
    const tabButton = (tab) => {
      const onclick = () => this.#show(this.#tab === tab ? null : tab);
      return h("button", { role: "tab", type: "button", "data-kind": tab.kind, onclick }, tab.label);
    };
    const button = (label, title, onclick) => h("button", { type: "button", title, onclick }, label);
    this.#buttons = [
      button("Reset", "Show the whole chart again", () => this.#reset()),
      button("PNG", "Download the chart", () =>
        this.#plotly.downloadImage(this.#plot, { filename: this.#tab?.kind, scale: 2 }),
      ),
    ];
    this.bar = h("div", { class: "chart-bar" }, fill(this.#tabs, tabs.map(tabButton)), this.#caveat, this.#buttons);
    this.element = h("div", { class: "charts" }, this.#message, this.#plot, this.#panel);
    this.#sizeObserver.observe(this.element);
    for (const host of [document.documentElement, document.body]) {
      this.#themeObserver.observe(host, { attributeFilter: THEME_ATTRIBUTES });
    }
    this.#scheme.addEventListener("change", this.#onScheme);
    watch(
      store,
      () => [store.metric, store.selection, store.table, store.choices],
      () => {
        this.bar.hidden = !store.metric;
        this.element.hidden = !store.metric || !this.#tab;
        this.#refresh();
      },
    );
    const open = (wanted) => this.#show(tabs.find((tab) => tab.kind === wanted) ?? null);
    const openChosen = (tab) => tab && tab.kind !== this.#tab?.kind && open(tab.kind);
    watch(
      store,
      () => [store.choices.tab],
      () => openChosen(store.choices.tab),
    );
    open(kind);
  }

  destroy() {
    this.#tab = null;
    this.#turns += 1;
    this.#sizeObserver.disconnect();
    this.#themeObserver.disconnect();
    this.#scheme.removeEventListener("change", this.#onScheme);
    this.#plotly?.purge(this.#plot);
  }

  #show(tab) {
    this.#tab = tab;
    this.element.hidden = !this.#store.metric || !tab;
    for (const button of this.#tabs.children) {
      button.setAttribute("aria-selected", button.dataset.kind === tab?.kind);
    }
    this.#say(tab?.figure ? "Loading the chart…" : null);
    this.#refresh();
  }

  #say(message) {
    fill(this.#message, message);
    this.#panel.hidden = !this.#tab?.element;
    const hasPlot = !message && Boolean(this.#tab?.figure);
    for (const element of [this.#plot, ...this.#buttons]) element.hidden = !hasPlot;
  }

  #reset() {
    this.#resets += 1;
    this.#tab?.onReset?.(this.#store);
    this.#refresh();
  }

  #resized() {
    if (this.element.clientWidth === this.#width) return;
    this.#width = this.element.clientWidth;
    this.#refresh();
  }

  // The figure is made after the tree has painted, and only for the latest of several changes.
  async #refresh() {
    const [store, tab, turn] = [this.#store, this.#tab, ++this.#turns];
    const isNarrowed = store.part || store.rank !== null;
    // A tab that chooses a part shows which itself.
    const differs = isNarrowed && tab && !tab.followsPart && !(store.part && tab.onRange);
    fill(this.#caveat, differs && (store.part ? "This chart is of all steps" : "Not by rank"));
    if (!tab || !store.metric) return;
    if (tab.element) return fill(this.#panel, tab.element(store));
    const isLatest = () => turn === this.#turns;
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    if (!isLatest() || !this.#width) return;
    const late = setTimeout(() => isLatest() && this.#say(store.resources.waiting), PATIENCE_MS);
    try {
      this.#plotly ??= await store.resources.plotly();
      const figure = isLatest() && (await tab.figure?.(store, getComputedStyle(this.element)));
      clearTimeout(late);
      if (isLatest()) await (typeof figure === "string" ? this.#say(figure) : this.#draw(tab, figure));
    } catch (error) {
      clearTimeout(late);
      if (isLatest()) this.#say(`The chart could not be drawn. ${error.message}`);
    }
  }

  async #draw(tab, figure) {
    const store = this.#store;
    for (const { overlay } of store.features) figure = overlay?.(store, tab.kind, figure) ?? figure;
    this.#say(null);
    const layout = {
      ...fitted(themed(figure.layout, getComputedStyle(this.element)), this.#width),
      ...(tab.onRange && { dragmode: "select", selectdirection: "h" }),
      height: Math.max(this.element.clientHeight, figure.layout.meta?.leastHeight ?? 0),
      // A zoom outlasts a change of selection.
      uirevision: `${tab.kind} ${store.metric.device} ${this.#resets}`,
    };
    const isNew = !this.#plot.on;
    let traces = this.#highlighted(figure.data);
    if (tab.inRange) {
      const shown = this.#plot.layout;
      const { range } = (shown?.uirevision === layout.uirevision ? shown : layout).xaxis;
      layout.xaxis.range = range;
      traces = traces.map((trace) => tab.inRange(trace, range));
    }
    const drawing = this.#plotly.react(this.#plot, traces, layout, PLOTLY_CONFIG);
    if (isNew) this.#listen();
    await drawing;
  }

  #listen() {
    const [store, plot] = [this.#store, this.#plot];
    const click = ({ points }) => {
      const point = points.find(({ customdata }) => customdata);
      if (this.#tab?.onClick) this.#tab.onClick(store, point ?? points[0]);
      else if (point) store.selectPath(point.customdata);
      // The selection zooms the icicle, so plotly must not do so as well.
      return false;
    };
    plot.on("plotly_icicleclick", click);
    plot.on("plotly_click", (event) => this.#tab?.kind !== "icicle" && click(event));
    plot.on("plotly_doubleclick", () => this.#reset());
    plot.on("plotly_relayout", () => this.#tab?.inRange && this.#refresh());
    plot.on("plotly_selected", (event) => event?.range?.x && this.#tab?.onRange?.(store, event.range.x));
    plot.on("plotly_clickannotation", ({ index, event }) => {
      const paths = (index === 0 && plot.layout.meta?.labelPaths) || [];
      const { top, height } = plot.querySelector(".annotation-text").getBoundingClientRect();
      const path = paths[Math.floor((paths.length * (event.clientY - top)) / height)];
      if (path) store.selectPath(path);
    });
  }

  #highlighted(traces) {
    const { selection, table, metric } = this.#store;
    const paths = selection && selection.path !== table.root.path && table.pathsWithin(selection);
    const hiddenPhase = { Forward: "backward", Backward: "forward" }[metric?.label];
    const points = traces.map(
      ({ customdata }) => paths && customdata?.flatMap((path, at) => (paths.has(path) ? [at] : [])),
    );
    // An empty list dims its whole trace, which is right only while another has some of the rows.
    const isDrawn = points.some((found) => found?.length);
    return traces.map((trace, at) => {
      const visible = !hiddenPhase || trace.name !== hiddenPhase;
      return { selectedpoints: (isDrawn && points[at]) || null, ...trace, visible };
    });
  }
}

function fitted(layout, width) {
  // By characters, with an entity as one. A title's middle is a path, and its ends say the rest.
  const [title, room] = [layout.title?.text?.match(/&[#\w]+;|./gu) ?? [], Math.floor(width / 13)];
  if (title.length > 2 * room) title.splice(room, title.length - 2 * room, "…");
  const isAbove = layout.showlegend && layout.legend.orientation === "h";
  const top = layout.margin?.t + (isAbove && width < TITLE_AND_LEGEND ? 18 : 0);
  return {
    ...layout,
    width,
    title: { ...layout.title, text: title.join("") },
    margin: { ...layout.margin, t: top },
  };
}

function themed(cached, { color, fontFamily, backgroundColor }) {
  const grid = "rgba(128,128,128,0.2)";
  // plotly writes a zoom into the ranges that it is given.
  const layout = structuredClone(cached);
  return {
    ...layout,
    paper_bgcolor: backgroundColor,
    plot_bgcolor: backgroundColor,
    font: { ...layout.font, color, family: fontFamily },
    xaxis: { ...layout.xaxis, gridcolor: grid, ticklabelstandoff: 4 },
    yaxis: { ...layout.yaxis, gridcolor: grid, ticklabelstandoff: 6 },
  };
}
