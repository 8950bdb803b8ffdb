// Numbers, times and names as the command line writes them.

export const number = (value, digits = 2) => value.toLocaleString("en", { maximumFractionDigits: digits });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part) => `${number(100 * part, 0)}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const now = () => Date.now() / 1000;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
export const isFinished = (state) => ["succeeded", "failed", "cancelled"].includes(state);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return bytes ? number(bytes / 1024 ** power, 1) + "BKMGTP"[power] : "0";
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)}ms`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const shown = parts.slice(parts.findIndex(([count]) => count >= 1)).slice(0, 2);
  return shown.map(([count, unit]) => (count >= 1 ? Math.floor(count) + unit : "")).join(" ").trim();
}

export const ago = (at) => (now() - at < 2 ? "just now" : `${duration(now() - at)} ago`);
export const clock = (at) => new Date(at * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const moment = (at) =>
  new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export function request({ cpus, memory_bytes, gpus, gpu_memory_bytes, disk_bytes, time_s, nodes, preemptible }) {
  const gpu = gpus ? counted(gpus, "GPU") : gpu_memory_bytes && `${size(gpu_memory_bytes)} on a GPU`;
  const disk = disk_bytes && `${size(disk_bytes)} of disk`;
  const each = [counted(cpus, "CPU"), memory_bytes && size(memory_bytes), gpu, disk].filter(Boolean).join(", ");
  return [nodes > 1 ? `${each} on each of ${nodes} nodes` : each, time_s && duration(time_s), preemptible && "preemptible"]
    .filter(Boolean)
    .join(", ");
}

// Without what would colour a terminal or turn the line around.
export const plain = (text) =>
  text
    .replace(/\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))/g, "")
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, "\ufffd");

const quoted = (word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
export const command = (words) => words.map(quoted).join(" ");

export const score = (value) => plain(String(typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(6)) : value));
export const values = (named, separator = " ") => plain(Object.entries(named).map(([name, value]) => `${name}=${value}`).join(separator));
