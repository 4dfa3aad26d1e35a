// The chart below the tree. It follows the view and the selection, and a click in it selects.

import { fill, h, watch } from "./dom.js";
import { icicleFigure, topFigure } from "./row-charts.js";

const CHART_NAMES = {
  icicle: "Icicle",
  top: "Top rows",
  timeline: "Timeline",
  memory: "Peak over time",
};
// Where JupyterLab, VS Code, marimo and Colab name their theme.
const THEME_ATTRIBUTES = ["data-jp-theme-name", "data-vscode-theme-name", "data-theme", "theme"];
const PLOTLY_CONFIG = {
  displaylogo: false,
  typesetMath: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
};

export class Charts {
  #store;
  #kind = null;
  #tabs = h("div", { class: "tabs", role: "tablist", "aria-label": "Charts" });
  #message = h("div", { class: "status", role: "status" });
  #plot = h("div", { class: "plot" });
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
    const tab = ([name, label]) => {
      const onclick = () => this.#show(this.#kind === name ? null : name);
      return h("button", { role: "tab", type: "button", "data-kind": name, onclick }, label);
    };
    fill(this.#tabs, Object.entries(CHART_NAMES).map(tab));
    this.element = h("div", { class: "charts" }, this.#tabs, this.#message, this.#plot);
    this.#sizeObserver.observe(this.element);
    for (const host of [document.documentElement, document.body]) {
      this.#themeObserver.observe(host, { attributeFilter: THEME_ATTRIBUTES });
    }
    this.#scheme.addEventListener("change", this.#onScheme);
    watch(
      store,
      () => [store.metric, store.selection],
      () => {
        this.element.hidden = !store.metric;
        this.#refresh();
      },
    );
    this.#show(kind);
  }

  destroy() {
    this.#kind = null;
    this.#sizeObserver.disconnect();
    this.#themeObserver.disconnect();
    this.#scheme.removeEventListener("change", this.#onScheme);
    this.#plotly?.purge(this.#plot);
  }

  #show(kind) {
    this.#kind = kind;
    for (const tab of this.#tabs.children) {
      tab.setAttribute("aria-selected", tab.dataset.kind === kind);
    }
    this.#say(
      kind && !this.#plotly ? "Loading the chart. In a notebook, this waits for the kernel." : null,
    );
    this.#refresh();
  }

  #say(message) {
    fill(this.#message, message);
    this.#plot.hidden = Boolean(message) || !this.#kind;
  }

  #resized() {
    if (this.element.clientWidth === this.#width) return;
    this.#width = this.element.clientWidth;
    this.#refresh();
  }

  // One drawing at a time, after the tree has painted. Changes that come meanwhile make one more.
  async #refresh() {
    this.#isStale = true;
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#isStale && this.#kind) {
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
    const store = this.#store;
    this.#plotly ??= await store.resources.plotly();
    const kind = this.#kind;
    if (!kind || !store.metric || !this.#width) return;
    const style = getComputedStyle(this.element);
    const figure = await this.#figure(kind, style);
    if (kind !== this.#kind) return;
    if (typeof figure === "string") return this.#say(figure);
    this.#say(null);

    const isNew = !this.#plot.on;
    const layout = {
      ...themed(figure.layout, style),
      width: this.#width,
      // A zoom into a timeline outlasts a change of selection.
      uirevision: kind === "icicle" || kind === "top" ? undefined : `${kind} ${store.metric?.device}`,
    };
    await this.#plotly.react(this.#plot, this.#highlighted(figure.data), layout, PLOTLY_CONFIG);
    if (!isNew) return;
    const select = ({ points: [point] }) => {
      if (point?.customdata) store.selectPath(point.customdata);
      // The selection zooms the icicle, so plotly must not do so as well.
      return false;
    };
    this.#plot.on("plotly_icicleclick", select);
    this.#plot.on("plotly_click", (event) => this.#kind !== "icicle" && select(event));
  }

  async #figure(kind, style) {
    const store = this.#store;
    if (kind === "icicle") return icicleFigure(store, style);
    if (kind === "top") return topFigure(store);
    const device = kind === "timeline" && store.view === "memory" ? "cpu" : store.metric.device;
    return store.resources.json(`${kind}:${device}`);
  }

  #highlighted(traces) {
    const { selection, table, metric } = this.#store;
    const paths = selection && selection.path !== table.root.path && table.pathsWithin(selection);
    const hiddenPhase = { Forward: "backward", Backward: "forward" }[metric?.label];
    return traces.map((trace) => {
      const points =
        paths && trace.customdata?.flatMap((path, at) => (paths.has(path) ? [at] : []));
      const visible = !hiddenPhase || trace.name !== hiddenPhase;
      return { ...trace, visible, selectedpoints: points?.length ? points : null };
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
    modebar: { bgcolor: backgroundColor, color: "rgba(128,128,128,0.6)", activecolor: color },
    xaxis: { ...layout.xaxis, gridcolor: grid, ticklabelstandoff: 4 },
    yaxis: { ...layout.yaxis, gridcolor: grid, ticklabelstandoff: 6 },
  };
}
