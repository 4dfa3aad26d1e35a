// Python for the user to copy.

import { h } from "./dom.js";

/** Folded under `label` until it is asked for. One click selects all of it. */
export const snippet = (label, code) =>
  h("details", { class: "snippet" }, h("summary", {}, label), h("pre", {}, code));
