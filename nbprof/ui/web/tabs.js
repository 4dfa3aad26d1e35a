// The chart tabs that every profile has. A tab has a `kind`, a `label` and one of:
//
//   figure(store, style)    a plotly figure or a promise of one; or a sentence on why there is none
//   element(store)          an element, for a tab that needs no plotly
//
// A figure is fitted to the panel, down to its `layout.meta.leastHeight`. A point with a row's path
// as `customdata` is highlighted with the selection, and a click on it selects. So does one on line n of
// an annotation, for the path at `layout.meta.labelPaths[n]`. A tab may add:
//
//   onClick(store, point)   in place of that
//   onRange(store, [a, b])  for a drag along the x axis, which then does not zoom
//   isOffered(store)        whether this profile gets the tab
//   followsPart             true if it draws the tree's figures, and not always the whole run's
//   onReset(store)          for the Reset button, beside undoing a zoom
//   inRange(trace, [a, b])  a trace as it is drawn for this range of the x axis, after any zoom

import { icicleFigure, topFigure } from "./row-charts.js";

// plotly points at the nearest corner of a curve. With each level's far end as a hidden point, it
// points at the level that is under the pointer.
function levelled({ data: [curve, ...others], layout }) {
  if (!curve) return { data: [], layout };
  const twice = (values) => values.flatMap((value) => [value, value]);
  const levels = {
    type: "scatter",
    mode: "none",
    showlegend: false,
    hoverinfo: "text",
    x: curve.x.flatMap((x, at) => [x, x + 0.999 * ((curve.x[at + 1] ?? x) - x)]),
    y: twice(curve.y),
    hovertext: twice(curve.hovertext),
    customdata: twice(curve.customdata),
  };
  return {
    data: [{ ...curve, hoverinfo: "skip" }, ...others, levels],
    layout: { ...layout, hovermode: "x", hoverdistance: -1 },
  };
}

// A span under this share of the chart has no room for its name, and one under the next no edge.
const [NAMED_SHARE, EDGED_SHARE] = [0.02, 0.004];

/** A name stands at its bar's start, so bars are cut to the range. Names are slow to draw. */
function spansInRange(trace, [from, until]) {
  const base = trace.base.map((start) => Math.max(start, from));
  const x = base.map((start, at) => Math.max(0, Math.min(trace.base[at] + trace.x[at], until) - start));
  const shares = x.map((length) => length / (until - from));
  const text = trace.text.map((name, at) => (shares[at] >= NAMED_SHARE ? name : ""));
  const color = shares.map((share) => (share >= EDGED_SHARE ? trace.meta.edge : trace.marker.color));
  return { ...trace, base, x, text, marker: { ...trace.marker, line: { ...trace.marker.line, color } } };
}

export const TABS = [
  {
    kind: "icicle",
    label: "Icicle",
    followsPart: true,
    figure: icicleFigure,
    onReset: (store) => store.select(null),
  },
  {
    kind: "top",
    label: "Top rows",
    followsPart: true,
    figure: topFigure,
    onClick: (store, point) => store.selectPath(point.customdata, { keepScope: true }),
    onReset: (store) => store.select(null),
  },
  {
    kind: "timeline",
    label: "Timeline",
    inRange: spansInRange,
    figure: ({ resources, view }) => resources.json(`timeline:${view === "cuda" ? view : "cpu"}`),
  },
  {
    kind: "memory",
    label: "Peak over time",
    figure: ({ resources, metric }) => resources.json(`memory:${metric.device}`).then(levelled),
  },
];
