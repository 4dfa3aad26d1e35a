// A row's code with a bar beside each line, and the list of the costliest lines.

import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { lineCostCells, lineCosts, lineScope, placeOfLine, rankedLines } from "./line-costs.js";

const COSTLIEST_SHOWN = 30;
// A passage that is longer than this shows only the surroundings of the lines that matter.
const SHORT_PASSAGE = 12;
// A line matters from this share of the row's figure.
const NOTABLE_SHARE = 0.01;

function passagesOf(store) {
  const { file = [], line, source } = store.data.features.lines.sources.columns;
  return file.map((name, at) => ({ file: name, first: line[at], texts: source[at].split("\n") }));
}

/** The innermost passage that holds a line. A function's first line is run by what defines it. */
function passageAround(passages, { file, line, source }) {
  const startsHere = (passage) => Number(passage.first === line);
  const around = passages
    .filter((p) => p.file === file && p.first <= line && line < p.first + p.texts.length)
    .sort((a, b) => startsHere(a) - startsHere(b) || a.texts.length - b.texts.length);
  return around[0] ?? { file, first: line, texts: [source ?? "(no source)"] };
}

/** `costs` are the passage's lines by number. */
function passageView(store, { file, first, texts }, costs, whole, own) {
  const indents = texts.filter((text) => text.trim()).map((text) => text.search(/\S/));
  const indent = Math.min(...indents);
  const chosen = store.choices.lines;
  const isChosen = (line) => chosen?.file === file && chosen.line === line;
  const matters = (line) => isChosen(line) || costs.get(line)?.cost > NOTABLE_SHARE * own;
  const item = (at) => {
    const [line, text] = [first + at, texts[at].slice(indent)];
    const cost = costs.get(line);
    const weight = matters(line) || !costs.size ? "" : cost ? "muted" : "faint";
    return h(
      "li",
      { class: weight, "data-line": line, "aria-current": isChosen(line) && "true" },
      costs.size > 0 && (cost ? lineCostCells(store, cost, whole) : [h("span"), h("span")]),
      h("span", { class: "line-number faint" }, String(line)),
      h("span", { class: "code", title: text.trim() }, text),
    );
  };
  const fold = (hidden) => {
    if (hidden.length < 3) return hidden.map(item);
    const onclick = () => element.replaceWith(...hidden.map(item));
    const label = `⋯ ${formatCount(hidden.length)} lines`;
    const element = h("li", { class: "line-gap" }, h("button", { type: "button", onclick }, label));
    return element;
  };

  const head = texts.findIndex((text) => !text.trim().startsWith("@"));
  const showsAll = texts.length <= SHORT_PASSAGE || !costs.size;
  const items = [];
  let hidden = [];
  texts.forEach((_, at) => {
    if (showsAll || at === head || [-1, 0, 1].some((step) => matters(first + at + step))) {
      items.push(fold(hidden), item(at));
      hidden = [];
    } else hidden.push(at);
  });
  return h("ol", { class: costs.size ? "costed" : "" }, items, fold(hidden));
}

function fileHeading(file) {
  const name = file.replace(/^.*[/\\](site|dist)-packages[/\\]/, "");
  return h("div", { class: "line-file muted", title: file }, h("bdi", {}, name));
}

/** Scroll the chosen line, or else the costliest, into view, and move nothing else on the page. */
function revealLine(scroller, line) {
  requestAnimationFrame(() => {
    const target =
      scroller.querySelector("[aria-current]") ?? scroller.querySelector(`[data-line="${line}"]`);
    if (target && target.offsetTop + 2 * target.offsetHeight > scroller.clientHeight) {
      scroller.scrollTop = target.offsetTop - scroller.clientHeight / 2;
    }
  });
}

function sourceView(store, node) {
  const passages = passagesOf(store);
  const rows = store.table.instances(node);
  const costs = lineCosts(store, new Set(rows.map((row) => row.path)), () => true);
  const claimed = costs.filter(({ line }) => line);
  if (!claimed.length) return classCode(store, passages, rows[0]);

  const own = costs.reduce((sum, { cost }) => sum + cost, 0);
  const whole = costs[0].cost;
  const byPassage = new Map();
  for (const cost of claimed) {
    const passage = passageAround(passages, cost);
    byPassage.set(passage, (byPassage.get(passage) ?? new Map()).set(cost.line, cost));
  }
  const rest = costs.find(({ line, cost }) => !line && cost);
  const scroller = h(
    "div",
    { class: "passages", tabindex: 0 },
    [...byPassage].map(([passage, lines], at, all) => [
      passage.file !== all[at - 1]?.[0].file && fileHeading(passage.file),
      passageView(store, passage, lines, whole, own),
    ]),
    rest &&
      h(
        "ol",
        { class: "costed" },
        h("li", { class: "muted" }, lineCostCells(store, rest, whole), h("span"), "On no line"),
      ),
  );
  revealLine(scroller, claimed[0].line);
  const over = rows.length > 1 ? `, over ${formatCount(rows.length)} rows` : "";
  return sourcePane(`${store.metric.title} with children${over}${lineScope(store)}`, scroller);
}

/** Without figures, the code of a class that is from a notebook. */
function classCode(store, passages, row) {
  const { path, source_file: files, source_line: lines } = store.data.details.columns;
  const at = path?.indexOf(row?.path);
  const passage = passages.find(({ file, first }) => file === files?.[at] && first === lines[at]);
  if (!passage) return null;
  const code = h("div", { class: "passages", tabindex: 0 }, passageView(store, passage, new Map()));
  return sourcePane(null, code);
}

const sourcePane = (heading, code) =>
  h(
    "div",
    { class: "source", role: "group", "aria-label": "Source" },
    heading && h("div", { class: "muted" }, heading),
    code,
  );

function costliestLines(store) {
  const costs = rankedLines(store).slice(0, COSTLIEST_SHOWN);
  const most = Math.max(...costs.map(({ cost }) => cost));
  const chosen = store.choices.lines;
  const entry = (cost) => {
    const { file, line, source } = cost;
    const rows = [...cost.rows].sort((a, b) => b[1] - a[1]).map(([path]) => path);
    const isChosen = chosen?.file === file && chosen.line === line;
    const at = isChosen ? rows.indexOf(store.selectedPath) : -1;
    const onclick = () => {
      store.choose("lines", { file, line });
      store.selectPath(rows[(at + 1) % rows.length]);
    };
    const count = at < 0 ? `×${formatCount(rows.length)}` : `${at + 1} of ${rows.length}`;
    const next = rows.length > 1 ? `, and ${rows.length - 1} more rows with further clicks` : "";
    return h(
      "li",
      { class: cost.leads ? "leading" : "", "aria-current": at >= 0 && "true" },
      h(
        "button",
        { type: "button", title: `${source ?? ""}\nGo to ${rows[0]}${next}`.trim(), onclick },
        lineCostCells(store, cost, most),
        h("span", { class: "code" }, source),
        h("span", { class: "muted" }, rows.length > 1 && count),
        h("span", { class: "line-place muted" }, h("bdi", {}, placeOfLine(file, line))),
      ),
    );
  };
  const heading = costs.length
    ? `${store.metric.title}${lineScope(store)}. Your lines are first, with the libraries they call.`
    : `No line has any ${store.metric.title}.`;
  return h(
    "div",
    { class: "costliest" },
    h("div", { class: "muted" }, heading),
    h("ol", { "aria-label": "Costliest lines" }, costs.map(entry)),
  );
}

export const linesFeature = {
  name: "lines",
  section: sourceView,
  tabs: [
    {
      kind: "lines",
      label: "Lines",
      element: costliestLines,
      isOffered: (store) => store.data.features.lines.entries.size > 0,
    },
  ],
};
