// Unpacking what Python sends: gzipped JSON, and plotly.js.

function unzipped(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

export const unpack = (bytes) => unzipped(bytes).json();

/**
 * Loads each of a host's resources once. `fetchBytes(name)` gives a promise of the packed form,
 * and `waiting` is what to say while that takes long.
 */
export class Resources {
  #fetchBytes;
  #loaded = new Map();

  constructor(fetchBytes, waiting = "Loading…") {
    this.waiting = waiting;
    this.#fetchBytes = fetchBytes;
  }

  #once(name, read) {
    if (!this.#loaded.has(name)) {
      const loading = this.#fetchBytes(name).then(read);
      loading.catch(() => this.#loaded.delete(name));
      this.#loaded.set(name, loading);
    }
    return this.#loaded.get(name);
  }

  json(name) {
    return this.#once(name, unpack);
  }

  /** plotly.js, which every explorer on the page shares once one of them has it. */
  async plotly() {
    const shared = Symbol.for("nbprof.plotly");
    const read = async (bytes) => {
      const source = await unzipped(bytes).text();
      return (globalThis[shared] ??= importBundle(source));
    };
    return globalThis[shared] ?? this.#once("plotly", read);
  }
}

// The bundle exports itself CommonJS-style when it sees `module` and `exports`, and would otherwise
// register with a RequireJS that the page may have.
async function importBundle(source) {
  const parts = ["const exports = {}, module = { exports }; let define;\n", source];
  const blob = new Blob([...parts, "\nexport default module.exports;"], {
    type: "text/javascript",
  });
  const url = URL.createObjectURL(blob);
  try {
    return (await import(url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}
