// Numbers as people read them. This follows nbprof/units.py, and a test holds the two together.

export const MISSING = "–";

/** @type {Record<string, [name: string, size: number][]>} */
const SCALES = {
  ms: [
    ["ns", 1e-6],
    ["µs", 1e-3],
    ["ms", 1],
    ["s", 1e3],
  ],
  bytes: ["B", "KiB", "MiB", "GiB", "TiB"].map((name, power) => [name, 1024 ** power]),
  count: ["", "k", "M", "G", "T", "P"].map((name, power) => [name, 1000 ** power]),
};

const fixedFormats = [0, 1, 2, 3, 4, 5].map(
  (digits) =>
    new Intl.NumberFormat("en-US", {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      roundingMode: "halfEven",
    }),
);

// Through a long decimal, so that rounding sees the double's exact value, as Python's does.
const fixed = (value, digits) => fixedFormats[digits].format(value.toFixed(20));

const needsFactor = (ratio) => ratio >= 10 || (ratio > 0 && ratio < 0.01);

function formatFactor(ratio) {
  if (ratio === 0 || ratio === Infinity) return ratio ? "∞" : "0×";
  if (ratio > 9999) return ">9999×";
  if (ratio < 0.0001) return "<0.0001×";
  const digits = [9.95, 0.995, 0.0995, 0.00995, 0.000995].filter((edge) => ratio < edge).length;
  return `${fixed(ratio, digits).replace(",", "")}×`;
}

/** `unit` is "ms", "bytes", "count", "calls" or "percent". */
export function formatValue(value, unit, signed = false) {
  if (!Number.isFinite(value)) return MISSING;
  const sign = signed && value > 0 ? "+" : "";
  if (unit === "calls") return sign + fixed(value, Number.isInteger(value) ? 0 : 1);
  if (unit === "percent") {
    if (signed && needsFactor(1 + value / 100)) return formatFactor(1 + value / 100);
    return `${sign}${fixed(value, value && Math.abs(value) < 9.95 ? 1 : 0).replace(",", "")}%`;
  }
  if (value === 0) return "0";
  const scale = SCALES[unit];
  const step = scale.find(([, size]) => Math.abs(value) / size < 999.5) ?? scale[scale.length - 1];
  const number = value / step[1];
  const whole = step === scale[0] && Number.isInteger(number);
  const digits = whole || Math.abs(number) >= 99.95 ? 0 : Math.abs(number) >= 9.995 ? 1 : 2;
  return `${sign}${fixed(number, digits).replaceAll(",", "")} ${step[0]}`.trimEnd();
}

/** Two ratios as changes, such as "+24% to +36%", or both as factors if either needs that. */
export function formatInterval(low, high) {
  if (Number.isNaN(low)) return MISSING;
  const asPercent = (ratio) => {
    const percent = Number(fixed(100 * (ratio - 1), 0));
    return `${percent > 0 ? "+" : ""}${percent}%`;
  };
  const ends = [low, high].map(needsFactor(low) || needsFactor(high) ? formatFactor : asPercent);
  return [...new Set(ends)].join(" to ");
}

export const formatCount = (count) => formatValue(count, "calls");

/** The unit, as a name and a size, that suits an axis reaching `largest`. */
export function axisUnit(unit, largest) {
  const steps = unit === "ms" ? SCALES.ms.slice(1) : SCALES.bytes.slice(0, 4);
  return steps.findLast(([, size]) => 2 * size <= largest) ?? steps[0];
}
