// CSV, byte for byte as nbprof/formats/csv/write.py writes it. A test holds the two together.

// Python's \s also takes the separators and U+0085, and leaves out U+FEFF.
const FORMULA = /^'*(?:[\t\r\n]|(?:[^\S\ufeff]|[\x1c-\x1f\x85])*[=+\-@＝＋－＠])/;
const UNWRITABLE = /[\0\ud800-\udfff]|\\(?=u(?:0000|005c|d[89a-f][0-9a-f]{2}))/gu;

function guard(raw) {
  const code = (found) => found.charCodeAt(0).toString(16).padStart(4, "0");
  const text = raw.replace(UNWRITABLE, (found) => `\\u${code(found)}`);
  return FORMULA.test(text) ? `'${text}` : text;
}

function pythonFloat(value) {
  if (Object.is(value, -0)) return "-0.0";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e16)) {
    return value.toExponential().replace(/e([+-])(\d)$/, "e$10$2");
  }
  return Number.isInteger(value) ? `${value}.0` : String(value);
}

/** The rows of `frame` at the positions `rows`. */
export function toCsv({ columns, exported }, rows) {
  const hasReturn = ({ key, kind }) =>
    key.includes("\r") ||
    (kind === "text" && rows.some((row) => columns[key]?.[row]?.includes("\r")));
  const quoteAllText = exported.some(hasReturn);
  const quoted = (text) =>
    quoteAllText || /[",\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  const field = (value, kind) => {
    if (value == null) return quoted("");
    if (kind === "text") return quoted(guard(value));
    const isWhole = kind === "count" && Number.isInteger(value) && Math.abs(value) < 1e16;
    return isWhole ? String(value) : pythonFloat(value);
  };
  const records = [
    exported.map(({ key }) => field(key, "text")),
    ...rows.map((row) => exported.map(({ key, kind }) => field(columns[key]?.[row], kind))),
  ];
  return records.map((fields) => `${fields.join(",")}\n`).join("");
}
