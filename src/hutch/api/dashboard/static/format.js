// Numbers and times as people read them.

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const amount = bytes / 1024 ** power;
  return `${+amount.toFixed(amount < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  if (seconds < 59.5) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const whole = Math.round(seconds);
  const [large, small] = whole < 3600 ? [[60, "min"], [1, "s"]] : whole < 86400 ? [[3600, "h"], [60, "min"]] : [[86400, "d"], [3600, "h"]];
  const rest = Math.floor((whole % large[0]) / small[0]);
  return `${Math.floor(whole / large[0])} ${large[1]}${rest ? ` ${rest} ${small[1]}` : ""}`;
}

export const secondsBetween = (start, end) => ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000;

export function relative(moment) {
  const seconds = secondsBetween(moment);
  if (Math.abs(seconds) < 5) return "just now";
  const rough = duration(Math.round(Math.abs(seconds))).split(" ", 2).join(" ");
  return seconds > 0 ? `${rough} ago` : `in ${rough}`;
}

export const clock = (moment) => new Date(moment).toLocaleTimeString([], { hourCycle: "h23" });
export const count = (number) => number.toLocaleString("en");
export const percent = (share, digits = 0) => `${+(100 * share).toFixed(digits)}%`;
export const dollars = (amount) => (amount == null ? null : `$${amount.toFixed(amount < 0.1 ? 4 : 2)}`);
export const words = (name) => name.replaceAll("_", " ");
