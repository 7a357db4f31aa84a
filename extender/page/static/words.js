export function size(mib) {
  const [scale, unit] = mib >= 2 ** 20 ? [2 ** 20, "TiB"] : mib >= 1024 ? [1024, "GiB"] : [1, "MiB"];
  // Down, so that a request for what is shown as free does fit.
  return `${(Math.floor((mib / scale) * 10) / 10).toLocaleString("en")} ${unit}`;
}

// For two sizes that must not look the same.
export const exactSize = (mib) => (mib % 512 || mib >= 2 ** 20 ? `${mib.toLocaleString("en")} MiB` : size(mib));

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))} s`;
  if (minutes < 120) return `${minutes} min`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

export const age = (since) => duration((Date.now() - Date.parse(since)) / 1000);
export const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
export const joined = (separator, ...parts) => parts.filter(Boolean).join(separator);
export const fullName = (each) => `${each.namespace}/${each.name}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
