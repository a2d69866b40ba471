// From a figure's values to pixels, ticks and text.

const digits = (value, most = 3) =>
  value.toLocaleString("en-US", Math.abs(value) >= 10 ** most ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: most });
const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

/** About `count` round values, from the last that is at most `low` to the first that is at least `high`. */
function roundTicks(low, high, count, isWhole) {
  const rough = (high - low || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(isWhole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(2, Math.ceil(high / step) - first + 1) }, (_, at) => (first + at) * step);
}

function logTicks(low, high, count) {
  if (high / low < 10) return roundTicks(low, high, count, false);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const every = Math.ceil((last - first) / (count + 1));
  return Array.from({ length: last - first + 1 }, (_, at) => 10 ** (first + at)).filter((_, at) => at % every === 0);
}

/** Unless `isExact`, a linear scale ends at ticks, so that it holds still while a live plot fills. */
function makeScale(kind, [low, high], [from, to], pixelsPerTick, isExact) {
  const count = Math.max(2, Math.abs(to - from) / pixelsPerTick);
  const isLog = kind === "log";
  const ticks = isLog ? logTicks(low, high, count) : roundTicks(low, high, count, kind === "whole");
  if (!isLog && !isExact) [low, high] = [ticks[0], ticks.at(-1)];
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const slope = (to - from) / (warp(high) - warp(low) || 1);
  const holds = (value) => low <= value && value <= high;
  return {
    from,
    to,
    holds,
    ticks: ticks.filter(holds),
    text: (value) => (isLog && value >= 1000 ? compact(value) : digits(value, 6)),
    pixel: (value) => Math.round(10 * (from + (warp(value) - warp(low)) * slope)) / 10,
    value: (pixel) => unwarp(warp(low) + (pixel - from) / slope),
  };
}
