// The exported page's entry point. Its resources are in the page, as base64.

import { mount } from "./explorer.js";
import { Resources } from "./resources.js";
import { Store } from "./store.js";

async function embedded(name) {
  const text = atob(document.getElementById(name).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

const container = document.querySelector("main");
const embeddedResources = new Resources(embedded);
const pageData = await embeddedResources.json("main");
mount(container, new Store(pageData, embeddedResources, container.dataset.view), "icicle");
