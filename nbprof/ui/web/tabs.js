// The chart tabs that every profile has. A tab has a `kind`, a `label` and one of:
//
//   figure(store, style)    a plotly figure or a promise of one; or a sentence on why there is none
//   element(store)          an element, for a tab that needs no plotly
//
// A figure is fitted to the panel, down to its `layout.meta.leastHeight`. A point with a row's path
// as `customdata` is highlighted with the selection, and a click on it selects. A tab may add:
//
//   onClick(store, point)   in place of that
//   onRange(store, [a, b])  for a drag along the x axis, which then does not zoom
//   onReset(store)          for the Reset button, beside undoing a zoom

import { icicleFigure, topFigure } from "./row-charts.js";

export const TABS = [
  {
    kind: "icicle",
    label: "Icicle",
    figure: icicleFigure,
    onReset: (store) => store.select(null),
  },
  { kind: "top", label: "Top rows", figure: topFigure, onReset: (store) => store.select(null) },
  {
    kind: "timeline",
    label: "Timeline",
    figure: ({ resources, view }) => resources.json(`timeline:${view === "cuda" ? view : "cpu"}`),
  },
  {
    kind: "memory",
    label: "Peak over time",
    figure: ({ resources, metric }) => resources.json(`memory:${metric.device}`),
  },
];
