// Figures as text. What is not known stays null, and its cell stays empty.

const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"];

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

export const percent = (share) => `${number(share * 100, share < 0.1 ? 1 : 0)}%`;

export const celsius = (value) => (value === null ? null : `${number(value)} °C`);

/** With `usedBytes`, both in the unit of the whole: "1.2 / 8 GiB". */
export function size(bytes, usedBytes = null) {
  if (!bytes) return null;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZES.length - 1);
  const figures = usedBytes === null ? [bytes] : [usedBytes, bytes];
  return `${figures.map((value) => number(value / 1024 ** power, 1)).join(" / ")} ${SIZES[power]}`;
}

export function milliseconds(ms) {
  if (ms === null) return null;
  return ms >= 1000 ? `${number(ms / 1000, 1)} s` : `${number(ms, ms < 1 ? 2 : ms < 100 ? 1 : 0)} ms`;
}

export function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600, 1)} h` : `${number(seconds / 86400, 1)} days`;
}
