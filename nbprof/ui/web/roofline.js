// The roofline: its chart, and in a row's details what bounds the row and what would help.

import { h } from "./dom.js";
import { formatValue } from "./format.js";

const withUnit = (value, unit) => formatValue(value, "count").replace(/^[\d.]+$/, "$& ") + unit;

function rooflineFacts(store, node) {
  const { rows, remarks } = store.data.features.roofline;
  // Its figures are for single rows, over the whole profile.
  const isWhole = !node.members && !store.part && store.rank == null;
  const at = rows && isWhole ? rows.columns.path.indexOf(node.path) : -1;
  if (at < 0) return [];
  const of = (key) => rows.columns[key]?.[at];
  const remark = remarks[of("remark")];
  if (!of("bound")) return [["Bound by", remark && h("span", { class: "muted" }, remark)]];
  const parts = (...texts) => texts.filter(Boolean).map((x) => h("span", { class: "part" }, x));
  const share = formatValue(100 * of("efficiency"), "percent");
  const traffic = parts(
    formatValue(of("bytes"), "bytes"),
    withUnit((1000 * of("bytes")) / of("time_ms"), "B/s"),
    of("intensity") > 0 && `${Number(of("intensity").toPrecision(3))} FLOPs per byte`,
  );
  return [
    ["Bytes moved", of("bytes") > 0 && traffic],
    ["Bound by", parts(h("b", {}, of("bound")), of("bytes") > 0 && `${share} of the roof`)],
    ["What helps", remark],
  ];
}

export const rooflineFeature = {
  name: "roofline",
  tabs: [
    {
      kind: "roofline",
      label: "Roofline",
      figure: ({ data, resources }) => data.features.roofline.whyNone ?? resources.json("roofline"),
    },
  ],
  facts: rooflineFacts,
};
