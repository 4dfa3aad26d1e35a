// The chart below the tree. It follows the view and the selection, and a click in it selects.

import { fill, h, watch } from "./dom.js";
import { TABS } from "./tabs.js";

// Where JupyterLab, VS Code, marimo and Colab name their theme.
const THEME_ATTRIBUTES = ["data-jp-theme-name", "data-vscode-theme-name", "data-theme", "theme"];
const PLOTLY_CONFIG = { displayModeBar: false, typesetMath: false, showTips: false };

export class Charts {
  #store;
  /** The open tab, if any. */
  #tab = null;
  #tabs = h("div", { class: "tabs", role: "tablist", "aria-label": "Charts" });
  #buttons;
  #message = h("div", { class: "status", role: "status" });
  #plot = h("div", { class: "plot" });
  #panel = h("div", { class: "panel" });
  #resets = 0;
  #plotly = null;
  #width = 0;
  #isDrawing = false;
  #isStale = false;
  #sizeObserver = new ResizeObserver(() => this.#resized());
  #themeObserver = new MutationObserver(() => this.#refresh());
  #scheme = matchMedia("(prefers-color-scheme: dark)");
  #onScheme = () => this.#refresh();

  constructor(store, kind) {
    this.#store = store;
    const tabs = [...TABS, ...store.features.flatMap((feature) => feature.tabs ?? [])];
    const tabButton = (tab) => {
      const onclick = () => this.#show(this.#tab === tab ? null : tab);
      return h("button", { role: "tab", type: "button", "data-kind": tab.kind, onclick }, tab.label);
    };
    const button = (label, title, onclick) => h("button", { type: "button", title, onclick }, label);
    this.#buttons = [
      button("Reset", "Show the whole chart again", () => this.#reset()),
      button("PNG", "Download the chart", () =>
        this.#plotly.downloadImage(this.#plot, { filename: this.#tab.kind, scale: 2 }),
      ),
    ];
    this.bar = h("div", { class: "chart-bar" }, fill(this.#tabs, tabs.map(tabButton)), this.#buttons);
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
    this.#show(tabs.find((tab) => tab.kind === kind) ?? null);
  }

  destroy() {
    this.#tab = null;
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
    this.#say(tab?.figure && !this.#plotly ? "Loading the chart…" : null);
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
    this.#tab.onReset?.(this.#store);
    this.#refresh();
  }

  #resized() {
    if (this.element.clientWidth === this.#width) return;
    this.#width = this.element.clientWidth;
    this.#refresh();
  }

  // One drawing at a time, after the tree has painted. Changes that come meanwhile make one more.
  async #refresh() {
    if (this.#tab?.element && this.#store.metric) fill(this.#panel, this.#tab.element(this.#store));
    this.#isStale = true;
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#isStale && this.#tab) {
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
      this.#isStale = false;
      try {
        await this.#draw();
      } catch (error) {
        this.#say(`The chart could not be drawn: ${error.message}`);
      }
    }
    this.#isDrawing = false;
  }

  async #draw() {
    const [store, tab] = [this.#store, this.#tab];
    if (!tab?.figure || !store.metric || !this.#width) return;
    this.#plotly ??= await store.resources.plotly();
    const style = getComputedStyle(this.element);
    let figure = store.metric && (await tab.figure(store, style));
    if (tab !== this.#tab || !store.metric) return;
    if (typeof figure === "string") return this.#say(figure);
    for (const { overlay } of store.features) figure = overlay?.(store, tab.kind, figure) ?? figure;
    this.#say(null);

    const isNew = !this.#plot.on;
    const layout = {
      ...themed(figure.layout, style),
      ...(tab.onRange && { dragmode: "select", selectdirection: "h" }),
      width: this.#width,
      height: Math.max(this.element.clientHeight, figure.layout.meta?.leastHeight ?? 0),
      // A zoom outlasts a change of selection.
      uirevision: `${tab.kind} ${store.metric.device} ${this.#resets}`,
    };
    await this.#plotly.react(this.#plot, this.#highlighted(figure.data), layout, PLOTLY_CONFIG);
    if (!isNew) return;
    const click = ({ points: [point] }) => {
      if (this.#tab.onClick) this.#tab.onClick(store, point);
      else if (point?.customdata) store.selectPath(point.customdata);
      // The selection zooms the icicle, so plotly must not do so as well.
      return false;
    };
    this.#plot.on("plotly_icicleclick", click);
    this.#plot.on("plotly_click", (event) => this.#tab.kind !== "icicle" && click(event));
    this.#plot.on("plotly_selected", (event) => {
      if (event?.range?.x) this.#tab.onRange?.(store, event.range.x);
    });
  }

  #highlighted(traces) {
    const { selection, table, metric } = this.#store;
    const paths = selection && selection.path !== table.root.path && table.pathsWithin(selection);
    const hiddenPhase = { Forward: "backward", Backward: "forward" }[metric?.label];
    return traces.map((trace) => {
      const points =
        paths && trace.customdata?.flatMap((path, at) => (paths.has(path) ? [at] : []));
      const visible = !hiddenPhase || trace.name !== hiddenPhase;
      return { selectedpoints: points?.length ? points : null, ...trace, visible };
    });
  }
}

function themed(layout, { color, fontFamily, backgroundColor }) {
  const grid = "rgba(128,128,128,0.2)";
  return {
    ...structuredClone(layout),
    paper_bgcolor: backgroundColor,
    plot_bgcolor: backgroundColor,
    font: { ...layout.font, color, family: fontFamily },
    xaxis: { ...layout.xaxis, gridcolor: grid, ticklabelstandoff: 4 },
    yaxis: { ...layout.yaxis, gridcolor: grid, ticklabelstandoff: 6 },
  };
}
