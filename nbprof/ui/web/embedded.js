// The resources that a page holds as base64.

import { Resources } from "./resources.js";

export const embedded = new Resources(async (name) => {
  const text = atob(document.getElementById(`nbprof-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
});
