// How numbers and states are put into words.

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

/** What a running turn is doing. */
export function activity({ stage, evaluated, to_evaluate: total }) {
  return {
    loading: "waiting for its model to load",
    queued: "queued",
    upstream: "waiting for the upstream",
    prefill: `prefilling, ${number(evaluated)} of ${number(total)} tokens`,
    generating: "generating",
  }[stage];
}
