// The resources that a page holds as base64.

import { Resources } from "./resources.js";

export const embedded = new Resources(async (name) => {
  const element = document.getElementById(`nbprof-${name}`);
  if (!element) throw new Error(`This page does not hold "${name}".`);
  const text = atob(element.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
});
