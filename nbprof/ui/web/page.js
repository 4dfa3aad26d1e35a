// The exported page's entry point.

import { embedded } from "./embedded.js";
import { mount } from "./explorer.js";
import { Store } from "./store.js";

const container = document.getElementsByTagName("main")[0];
mount(container, new Store(await embedded.json("main"), embedded, container.dataset.view), "icicle");
