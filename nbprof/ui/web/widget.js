// The anywidget entry point: ties the store to the traits of nbprof/ui/explorer.py.

import { h, watch } from "./dom.js";
import { mount } from "./explorer.js";
import { failureBanner, findingList } from "./header.js";
import { Resources, unpack } from "./resources.js";
import { Store } from "./store.js";

// A long list of rows goes to the kernel only after the screen has had time to paint.
const LONG_REPORT = 1000;
const LONG_REPORT_DELAY_MS = 200;

// A busy kernel and one that is gone can look the same from here.
const WAITING = "Waiting for the kernel. If it has restarted, run the cell again.";
const GONE = "The kernel no longer has this profile: run the cell again.";

/** Whether `send` worked. After a restart it throws, and the tree must go on without the kernel. */
function reachesKernel(send) {
  try {
    send();
    return true;
  } catch {
    return false;
  }
}

function askKernel(model, name) {
  return new Promise((resolve, reject) => {
    const onMessage = (message, buffers) => {
      if (message.resource !== name) return;
      model.off("msg:custom", onMessage);
      if (message.error) reject(new Error(message.error));
      else resolve(buffers[0]);
    };
    model.on("msg:custom", onMessage);
    if (!reachesKernel(() => model.send({ resource: name }))) onMessage({ resource: name, error: GONE });
  });
}

/**
 * anywidget holds the kernel's messages until the widget has started, and drops them for good if
 * that took over 2 s (`Runtime.ready` in its source). They then go straight to the handler of
 * ipywidgets that it wraps, and the kernel sends the traits again.
 */
async function recoverMessages(proxy) {
  // `render` is given a proxy, whose `set` returns the model behind it.
  const model = proxy.set("view", proxy.get("view"));
  try {
    await model?._handle_comm_msg?.({ content: { data: {} } });
  } catch {
    const { _handle_comm_msg: handle } = Object.getPrototypeOf(model.constructor).prototype;
    model.comm?.on_msg(handle.bind(model));
    reachesKernel(() => proxy.send({ resend: true }));
  }
}

/** Keep a trait and its value in the store the same, whichever of them changes. */
function link(model, store, trait, read, write) {
  const pull = () => model.get(trait) !== read() && write(model.get(trait));
  let last = read();
  store.subscribe(() => {
    if (read() === last) return;
    last = read();
    if (model.get(trait) === last) return;
    model.set(trait, last);
    reachesKernel(() => model.save_changes());
  });
  model.on(`change:${trait}`, pull);
  pull();
}

/**
 * A notebook saves `_payload`, so that is redacted. This puts the user's own code, paths and error
 * message in their places on screen. While the kernel is busy or gone, the redacted text stays.
 */
async function showVerbatim(store, el) {
  const found = await store.resources.json("verbatim").catch(() => null);
  if (!found) return;
  const { features, ...parts } = found;
  Object.assign(store.data, parts);
  Object.assign(store.data.features, features);
  if (!store.part) store.marks = new Map(parts.marks);
  el.querySelector(".nbprof-banner")?.replaceWith(failureBanner(store));
  if (parts.findings) el.querySelector(".nbprof-findings").replaceWith(findingList(store));
  // The rows, the details and the open tab are drawn again after any choice.
  store.choose("verbatim", true);
}

async function render({ model, el }) {
  await recoverMessages(model);
  const data = await unpack(model.get("_payload"));
  const resources = new Resources((name) => askKernel(model, name), WAITING);
  const store = new Store(data, resources, model.get("view"));
  const unmount = mount(el, store);
  showVerbatim(store, el);
  // The static tree is another output, which reads this variable. See static.py.
  const hideStatic = h("style", {}, `:root { ${model.get("_pair")}: none }`);
  document.head.append(hideStatic);

  link(
    model,
    store,
    "view",
    () => store.view,
    (view) => store.setView(view),
  );
  link(
    model,
    store,
    "selected",
    () => store.selectedPath,
    (path) => store.selectPath(path),
  );
  link(
    model,
    store,
    "rank",
    () => store.rank,
    (rank) => store.setRank(rank),
  );

  let timer;
  const report = () => {
    const { rank, byClass, part } = store;
    const onScreen = { rank, byClass, steps: part?.steps, rows: store.rowsOnScreen() };
    reachesKernel(() => model.send({ onScreen }));
  };
  watch(
    store,
    () => [store.lines],
    () => {
      clearTimeout(timer);
      timer = setTimeout(report, store.lines.length > LONG_REPORT ? LONG_REPORT_DELAY_MS : 0);
    },
  );
  return () => {
    clearTimeout(timer);
    hideStatic.remove();
    unmount();
  };
}

export default { render };
