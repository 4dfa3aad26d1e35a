// Ticking rows in the Memory view forecasts checkpointing them. Python has worked out what each row
// changes, and the changes of rows that do not hold each other add up.

import { snippet } from "./snippet.js";
import { fill, h, watch } from "./dom.js";
import { formatValue } from "./format.js";

const CODE_WIDTH = 88;
const NOTHING_TICKED = { paths: new Set() };
const tickables = new WeakMap();

const ticksOf = (store) => store.choices.forecast ?? NOTHING_TICKED;

function canForecast({ view, metric, rank, part, byClass, data }) {
  const isEntireRun = rank === null && !part && !byClass;
  return view === "memory" && isEntireRun && metric?.device === data.features.forecast.device;
}

/** The paths that a row's box stands for: its own, its repeats', or a ModuleList's members'. */
function pathsToTick({ data, table }, node) {
  if (!tickables.has(data)) tickables.set(data, new Set(data.features.forecast.paths));
  const of = (row) => {
    if (row.text("kind") === "container") return row.children.flatMap(of);
    return tickables.get(data).has(row.path) ? [row.path] : [];
  };
  return node.rows.flatMap((row) => of(table.nodes[row]));
}

async function tick(store, changed, isTicked) {
  const paths = new Set(ticksOf(store).paths);
  for (const path of changed) {
    const row = store.table.byPath.get(path);
    for (const other of [...row.ancestors(), ...row.subtree()]) paths.delete(other.path);
    if (isTicked) paths.add(path);
  }
  store.choose("forecast", { paths });
  if (!paths.size) return;
  store.choose("tab", { kind: "memory" });
  const outcome = await store.resources.json("forecast").then(
    (curve) => replayed(curve, paths),
    (error) => ({ error: `The forecast could not be loaded: ${error.message}` }),
  );
  if (ticksOf(store).paths === paths) store.choose("forecast", { paths, ...outcome });
}

function replayed(curve, paths) {
  const rises = new Float64Array(curve.levels.length + 1);
  let ms = 0;
  for (const path of paths) {
    ms += curve.rows[path].ms;
    for (const [from, until, size] of curve.rows[path].changes) {
      rises[from] += size;
      rises[until] -= size;
    }
  }
  let change = 0;
  const levels = curve.levels.map((level, at) => {
    change += rises[at];
    return level === null ? null : level + change;
  });
  const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
  return { curve, levels, ms, before: highest(curve.levels), peak: highest(levels) };
}

function tickBox(store, node) {
  const paths = canForecast(store) ? pathsToTick(store, node) : [];
  if (!paths.length) return [];
  const ticked = paths.filter((path) => ticksOf(store).paths.has(path)).length;
  const box = h("input", {
    class: "tick",
    type: "checkbox",
    title: "Forecast checkpointing this",
    "aria-label": `Checkpoint ${node.path || node.name}`,
    onchange: () => tick(store, paths, box.checked),
  });
  box.checked = ticked === paths.length;
  box.indeterminate = ticked > 0 && !box.checked;
  return [box];
}

/** The code for these rows, as `checkpoint_code` in Python writes it, or else what to do. */
function offer(rows) {
  const unnamed = rows.find((row) => row.byHand);
  if (unnamed) return h("span", { class: "muted" }, unnamed.byHand);
  const lines = ["import nbprof"];
  for (const variable of new Set(rows.map((row) => row.variable))) {
    const own = rows.filter((row) => row.variable === variable);
    const hasAll = (row) => own.filter(({ list }) => list === row.list).length === row.listSize;
    const names = [...new Set(own.map((row) => (hasAll(row) ? row.list : row.name)))];
    const given = names.join() === "''" ? [variable] : [variable, ...names];
    const call = `nbprof.checkpoint(${given.join(", ")})`;
    const tall = ["nbprof.checkpoint(", ...given.map((text) => `    ${text},`), ")"];
    lines.push(own[0].remark, ...(call.length > CODE_WIDTH ? tall : [call]));
  }
  return snippet("Code", lines.filter(Boolean).join("\n"));
}

function forecastWords(store) {
  const { paths, curve, before, peak, ms, error } = ticksOf(store);
  const hint = paths.size ? "Loading the forecast…" : "Tick rows to forecast checkpointing them.";
  if (!curve) return h("span", { class: "muted" }, error ?? hint);
  const clear = () => store.choose("forecast", NOTHING_TICKED);
  const size = (bytes) => formatValue(bytes, "bytes");
  const shift = (older) => [`${size(older + before)} → `, h("b", {}, size(older + peak))];
  return [
    h("span", {}, `With ${paths.size} checkpointed: peak `, shift(0)),
    curve.older !== null && h("span", {}, "total ", shift(curve.older)),
    // A dry run has no times.
    ms > 0 && h("span", {}, h("b", {}, formatValue(ms, "ms", true)), " a step"),
    h("button", { class: "link", type: "button", onclick: clear }, "Clear"),
    offer(Object.keys(curve.rows).flatMap((path) => (paths.has(path) ? [curve.rows[path]] : []))),
  ];
}

function forecastStrip(store) {
  const element = h("div", { class: "forecast", "aria-live": "polite" });
  watch(
    store,
    () => [canForecast(store), ticksOf(store)],
    () => {
      element.hidden = !canForecast(store);
      fill(element, forecastWords(store));
    },
  );
  return element;
}

function withForecast(store, kind, figure) {
  const { curve, levels, peak } = ticksOf(store);
  if (kind !== "memory" || !curve || !canForecast(store)) return figure;
  const color = store.data.chartStyle.named.better;
  const trace = {
    type: "scatter",
    name: "forecast",
    x: curve.x,
    y: levels.map((level) => (level === null ? null : level / curve.unit)),
    hovertext: levels.map((level) => `Forecast <b>${formatValue(level, "bytes")}</b>`),
    hoverinfo: "text",
    mode: "lines",
    line: { shape: "hv", width: 1.8, color },
  };
  const layout = { ...figure.layout, showlegend: true };
  // In a loop only a few steps have a forecast, so the chart closes in on the highest.
  const top = levels.indexOf(peak);
  const range = [curve.x[levels.lastIndexOf(null, top) + 1], curve.x.at(levels.indexOf(null, top))];
  if (range[1] - range[0] < layout.xaxis.range[1] / 2) layout.xaxis = { ...layout.xaxis, range };
  return { ...figure, data: [...figure.data, trace], layout };
}

export const forecastFeature = {
  name: "forecast",
  marks: tickBox,
  strip: forecastStrip,
  overlay: withForecast,
};
