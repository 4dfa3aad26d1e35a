// The CSV button, with a menu for the choice between all rows and those on screen.

import { toCsv } from "./csv.js";
import { fill, h } from "./dom.js";
import { formatCount } from "./format.js";
import { TreeNode } from "./nodes.js";

const frameOf = (store) => (store.byClass ? store.table.classFrame : store.table.frame);
const allRows = (store) => [...Array(frameOf(store).size).keys()];

/**
 * The table with the columns on screen that its own file lacks, such as "Self at peak".
 * @param {Store} store
 */
function frameOnScreen(store) {
  const frame = frameOf(store);
  const [columns, exported] = [{ ...frame.columns }, [...frame.exported]];
  for (const { key, unit } of store.columns) {
    if (["text", "interval"].includes(unit) || exported.some((other) => other.key === key)) continue;
    const values = allRows(store).map((row) => new TreeNode(frame, [row]).value(key));
    columns[key] = values.map((value) => (Number.isNaN(value) ? null : value));
    exported.push({ key, kind: unit === "bytes" ? "count" : "float" });
  }
  return { columns, exported };
}

/** @param {Store} store */
function saveCsv(store, frame, rows) {
  const parts = [
    store.data.isComparison ? "comparison" : "profile",
    store.rank !== null && `rank${store.rank}`,
    store.part?.label.toLowerCase().replace(/\W+/g, "-"),
    store.byClass && "by-class",
  ];
  const href = URL.createObjectURL(new Blob([toCsv(frame, rows)], { type: "text/csv" }));
  const link = h("a", { href, download: `${parts.filter(Boolean).join("-")}.csv` });
  // VS Code saves the file from a listener on the page, which a detached link would not reach.
  document.body.append(link);
  link.click();
  link.remove();
  // The browser reads the blob after the click has returned.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Store} store */
export function downloadButton(store) {
  const menu = h("div", { role: "menu", class: "menu", hidden: "" });
  const show = (shown) => {
    menu.hidden = !shown;
    more.setAttribute("aria-expanded", shown);
  };
  const item = (label, frame, rows, lines = rows.length) => {
    const onclick = () => {
      saveCsv(store, frame(store), rows);
      more.focus();
      show(false);
    };
    const unfolded = lines < rows.length ? `, unfolded to ${formatCount(rows.length)}` : "";
    const attributes = { role: "menuitem", type: "button", disabled: !lines && "", onclick };
    return h("button", attributes, `${label} (${formatCount(lines)}${unfolded})`);
  };
  const more = h("button", {
    class: "more",
    type: "button",
    "aria-label": "Choose rows to download",
    "aria-haspopup": "menu",
    "aria-expanded": "false",
    onclick: () => {
      const onScreen = item("Rows on screen", frameOnScreen, store.rowsOnScreen(), store.lines.length);
      fill(menu, item("All rows", frameOf, allRows(store)), onScreen);
      show(menu.hidden);
      menu.firstChild.focus();
    },
  });
  // Safari moves the focus away on a press, which would close the menu before the click.
  menu.addEventListener("mousedown", (event) => event.preventDefault());
  const onkeydown = (event) => {
    if (event.key === "Escape") {
      more.focus();
      show(false);
    } else if (!menu.hidden && ["ArrowDown", "ArrowUp"].includes(event.key)) {
      event.preventDefault();
      const focused = menu.getRootNode().activeElement;
      (focused === menu.firstChild ? menu.lastChild : menu.firstChild).focus();
    }
  };
  const onfocusout = ({ currentTarget, relatedTarget }) => {
    if (!currentTarget.contains(relatedTarget)) show(false);
  };
  const onclick = () => saveCsv(store, frameOf(store), allRows(store));
  return h(
    "div",
    { class: "segments download", onkeydown, onfocusout },
    h("button", { type: "button", title: "Download all rows", onclick }, "CSV"),
    more,
    menu,
  );
}
