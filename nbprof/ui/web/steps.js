// The Steps tab. Choosing steps there narrows the tree to them, as `Profile.select` would.

import { formatValue } from "./format.js";

// An outline in the accent colour, since a grey band would pass for a bar that was only timed.
const CHOSEN = { fillcolor: "rgba(33,150,243,0.08)", line: { color: "rgb(33,150,243)", width: 1.5 } };

export const stepsFeature = {
  name: "steps",
  tabs: [
    {
      kind: "steps",
      label: "Steps",
      figure: stepsFigure,
      onClick: (store, { x }) => chooseSteps(store, x, x),
      onRange: (store, ends) => chooseSteps(store, Math.min(...ends), Math.max(...ends)),
      onReset: (store) => store.setPart(null),
    },
  ],
  onFinding: (store, { step }) => step !== null && chooseSteps(store, step, step),
};

async function stepsFigure({ resources, view, part }) {
  const { data, layout } = await resources.json(`steps:${view === "cuda" ? view : "cpu"}`);
  const [x0, x1] = [part?.steps[0] - 0.5, part?.steps.at(-1) + 0.5];
  const band = { type: "rect", yref: "paper", x0, x1, y0: 0, y1: 1, layer: "below" };
  const shapes = part ? [{ ...band, ...CHOSEN }] : [];
  // A new revision takes away plotly's own box round a drag, which would swallow the next click.
  return { data, layout: { ...layout, shapes, selections: [], selectionrevision: performance.now() } };
}

/** Steps that were not kept have no rows, so the nearest one that was stands in. */
async function chooseSteps(store, low, high) {
  let byStep;
  try {
    byStep = await store.resources.json("steps");
  } catch (error) {
    return store.report(`The steps could not be loaded. ${error.message}`);
  }
  if (!byStep.kept.length) return store.report("No step has rows of its own.");
  const [first, last] = [Math.round(low), Math.round(high)];
  const distance = (step) => Math.max(first - step, step - last, 0);
  const nearest = byStep.kept.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const steps = distance(nearest) ? [nearest] : byStep.kept.filter((step) => !distance(step));
  const range = steps.length > 1 ? `steps ${steps[0]} to ${steps.at(-1)}` : `step ${steps[0]}`;
  let label = range.replace("s", "S");
  if (steps.at(-1) - steps[0] >= steps.length) label = `${steps.length} kept of ${range}`;
  if (distance(nearest)) label += ", the nearest kept";
  const wanted = new Set(steps);
  const table = tableOfSteps(store.data, byStep, wanted);
  const marks = spansInSteps(store.data.features.steps, table, byStep, wanted);
  store.setPart({ label, steps, table, marks, ops: opsInSteps(byStep.ops, wanted) });
}

function tableOfSteps({ table, moduleKinds }, { kept, peaks, lines }, wanted) {
  const { parents, rows } = table;
  const figures = {};
  const own = (key, join, counts = (step) => wanted.has(step)) => {
    const values = parents.map(() => 0);
    lines[key]?.forEach((value, at) => {
      if (counts(lines.step[at])) values[lines.row[at]] = join(values[lines.row[at]], value);
    });
    return values;
  };
  const sum = (a, b) => a + b;
  const rolledUp = (values, join) => {
    const all = [...values];
    for (let row = all.length - 1; row > 0; row--) all[parents[row]] = join(all[parents[row]], all[row]);
    return all;
  };
  const add = (device, name, values) => {
    figures[`${device}_self_${name}`] = values;
    figures[`${device}_${name}`] = rolledUp(values, sum);
  };

  figures.calls = own("calls", sum).with(0, 1);
  figures.flops = rolledUp(own("flops", sum), sum);
  for (const device of ["cpu", "cuda"]) {
    for (const name of ["fwd_ms", "bwd_ms", "alloc_bytes", "freed_bytes"]) {
      add(device, name, own(`${device}_${name}`, sum));
    }
    const [forward, backward] = ["fwd", "bwd"].map((pass) => figures[`${device}_self_${pass}_ms`]);
    add(device, "ms", forward.map((ms, row) => ms + backward[row]));

    const levels = peaks[device].map((level, at) => (wanted.has(kept[at]) ? level : -Infinity));
    const highest = Math.max(...levels);
    const fullest = kept[levels.indexOf(highest)];
    add(device, "at_peak_bytes", own(`${device}_at_peak_bytes`, sum, (step) => step === fullest));
    const rises = own(`${device}_peak_bytes`, Math.max);
    figures[`${device}_peak_bytes`] = rolledUp(rises, Math.max)
      .map((below, row) => (figures.calls[row] ? rises[row] : below))
      .with(0, highest);
    const held = rolledUp(own(`${device}_held_bytes`, Math.max), Math.max);
    const alone = [...held];
    parents.forEach((parent, row) => parent >= 0 && (alone[parent] -= held[row]));
    figures[`${device}_held_bytes`] = held;
    figures[`${device}_self_held_bytes`] = alone.map((bytes) => Math.max(bytes, 0));
  }

  // The spread and the shapes are the whole run's, and what it lacks its steps lack too.
  const columns = {};
  for (const [key, values] of Object.entries(rows.columns)) {
    if (/_std$|_shapes$/.test(key)) continue;
    columns[key] = figures[key]?.map((value, row) => (values[row] === null ? null : value)) ?? values;
  }
  const classes = classesInSteps(table, columns, figures, moduleKinds);
  return { ...table, rows: { ...rows, columns }, classes };
}

/** As `by_type` in Python: a module inside one of its own class counts once. */
function classesInSteps({ classes, parents }, columns, figures, moduleKinds) {
  const place = new Map(classes.columns.type?.map((type, at) => [type, at]));
  const classOf = parents.map((_, row) =>
    moduleKinds.includes(columns.kind[row]) ? place.get(columns.type[row]) : undefined,
  );
  const isInner = (row, above = parents[row]) =>
    above > 0 && (classOf[above] === classOf[row] || isInner(row, parents[above]));
  const inner = parents.map((_, row) => isInner(row));
  const totals = { ...classes.columns };
  for (const key of Object.keys(figures).filter((name) => totals[name] && columns[name])) {
    const isOwn = key === "calls" || key.includes("_self_");
    const join = /^(cpu|cuda)_peak/.test(key) ? Math.max : (a, b) => a + b;
    totals[key] = totals[key].map(() => null);
    columns[key].forEach((value, row) => {
      if (value === null || classOf[row] === undefined || (inner[row] && !isOwn)) return;
      totals[key][classOf[row]] = join(totals[key][classOf[row]] ?? 0, value);
    });
  }
  return { ...classes, columns: totals };
}

/** The marks of sections, as `_marks` in features/steps.py gives them for the whole run. */
function spansInSteps({ spanHelp, spanFactor }, { rows }, { spans }, wanted) {
  const totals = new Map();
  for (const [step, path, cpu, cuda] of spans) {
    const sum = totals.get(path) ?? { cpu: 0, cuda: 0 };
    if (wanted.has(step)) totals.set(path, { cpu: sum.cpu + cpu, cuda: sum.cuda + cuda });
  }
  const own = (path, view) => rows.columns[`${view}_ms`]?.[rows.columns.path.indexOf(path)];
  return [...totals].map(([path, times]) => [
    path,
    Object.entries(times)
      .filter(([view, ms]) => ms > spanFactor * own(path, view))
      .map(([view, ms]) => ({ text: `span ${formatValue(ms, "ms")}`, help: spanHelp[view], view })),
  ]);
}

function opsInSteps(ops, wanted) {
  const within = (_, at) => wanted.has(ops.columns.step[at]);
  const columns = Object.entries(ops.columns).map(([key, values]) => [key, values.filter(within)]);
  return { ...ops, columns: Object.fromEntries(columns) };
}
