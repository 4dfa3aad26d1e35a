// Making elements. Strings always go in as text, so no name in a profile can become markup.

/** An element with `attributes` (listeners start with "on"; null and false are left out). */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "class") element.className = classNames(value);
    else if (name === "style") element.style.cssText = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  appendAll(element, children);
  return element;
}

/** Replace the children of `element`, skipping absent ones. */
export function fill(element, ...children) {
  element.replaceChildren();
  appendAll(element, children);
  return element;
}

function appendAll(element, children) {
  for (const child of children) {
    if (Array.isArray(child)) appendAll(element, child);
    else if (child) element.append(child);
  }
}

// The prefix keeps the explorer's classes apart from those of the page around it.
const classNames = (names) => names.replace(/\S+/g, "nbprof-$&");

/**
 * A button that reads as a link and selects the row at `path`.
 * @param {Store} store
 */
export function pathLink(store, path, text = path) {
  const onclick = () => store.selectPath(path);
  return h("button", { class: "link", type: "button", title: path, onclick }, h("bdi", {}, text));
}

/** A track filled to `share` of its width. */
export function meter(share, colour) {
  const style = `width:${100 * Math.max(0, share || 0)}%;background:${colour}`;
  return h("span", { class: "meter" }, h("span", { style }));
}

/**
 * Call `draw` now, and again after a change to the store that alters the values from `inputs`.
 * @param {Store} store
 */
export function watch(store, inputs, draw) {
  /** @type {unknown[] | null} */
  let last = null;
  const check = () => {
    const now = inputs();
    if (last?.every((value, at) => value === now[at])) return;
    last = now;
    draw();
  };
  store.subscribe(check);
  check();
}
