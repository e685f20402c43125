// Line charts, drawn by uPlot. A line has `name`, `shade`, `dash` and `run`, and the columns `xs`, `steps` and `values`.
// A null value is a gap. An evaluation's line also has `lows` and `highs`.

const GRID = "#8883";
const REACH_PX = 4; // Where several steps share a pixel, the pointer picks among those this near.
const DRAG_PX = 4;

const plots = new Set();
const sizer = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.clientWidth) target.plot.setSize({ width: target.clientWidth, height: target.plot.height });
  }
});

// `options` are uPlot's. The chart follows its holder's width. A drag calls `onZoom` with two values of x, and does
// not zoom by itself, since the zoom is in the address.
function addPlot(holder, options, columns, onZoom) {
  function setSelect(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width >= DRAG_PX) onZoom(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  const plot = new uPlot({
    ...options,
    width: holder.clientWidth || 300,
    legend: { show: false },
    cursor: { y: false, drag: { setScale: false }, bind: { dblclick: () => null }, ...options.cursor },
    hooks: { setSelect: [setSelect], ...options.hooks },
  }, columns, holder);
  holder.plot = plot;
  plots.add(holder);
  sizer.observe(holder);
  return plot;
}

// uPlot listens to the window, so a chart that has left the page would otherwise be kept.
function removeOldPlots() {
  for (const holder of [...plots].filter((own) => !own.isConnected)) {
    sizer.unobserve(holder);
    holder.plot.destroy();
    plots.delete(holder);
  }
}

function axisOf(format, more = {}) {
  return {
    stroke: () => getComputedStyle(find("#freshness")).color,
    font: "11px system-ui, sans-serif",
    grid: { stroke: GRID, width: 1 },
    ticks: { show: false },
    values: (plot, splits) => splits.map(format),
    ...more,
  };
}

// The mean of the steps around each, over `width` steps. A gap stays a gap.
function smoothed(values, width) {
  const sums = [0];
  const counts = [0];
  values.forEach((value, at) => {
    sums.push(sums[at] + (value ?? 0));
    counts.push(counts[at] + (value !== null));
  });
  const reach = Math.floor(width / 2);
  return values.map((value, at) => {
    const [start, end] = [Math.max(0, at - reach), Math.min(values.length, at + reach + 1)];
    return value === null ? null : (sums[end] - sums[start]) / (counts[end] - counts[start]);
  });
}

function valueRange(plot, low, high) {
  if (low == null) return [0, 1];
  if (low > 0 && low < 0.6 * high) low = 0;
  const isFlat = high - low <= 1e-6 * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 4 || 1 : 0.06 * (high - low);
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

// A value between two gaps has no line through it, so it always gets a point.
function lonePoints(plot, series, areAllShown) {
  if (areAllShown) return null;
  const values = plot.data[series];
  const places = [...values.keys()].filter((at) => values[at] !== undefined); // The rest belong to other lines.
  const isLone = (at, n) => values[at] !== null && values[places[n - 1]] == null && values[places[n + 1]] == null;
  const lone = places.filter((at, n) => isLone(at, n) && at >= plot.series[0].idxs[0] && at <= plot.series[0].idxs[1]);
  return lone.length ? lone : null;
}

// A line becomes several of uPlot's series. The first is the one that is drawn in full.
function layersOf(line) {
  const points = { size: 5, fill: line.shade, filter: lonePoints, space: 14 };
  const main = { stroke: line.shade, width: 1.6, dash: line.dash?.map((length) => length * devicePixelRatio), points };
  const behind = { stroke: `${line.shade}${line.lows ? "00" : "66"}`, width: 1, points: { show: false } };
  if (line.lows) return [[main, line.values], [behind, line.highs], [behind, line.lows]];
  if (line.smooth) return [[main, line.smooth], [behind, line.values]];
  return [[main, line.values]];
}

// The place in a line that the pointer means: the nearest step, or of several that are near, the nearest value.
function placeUnder(plot, line, [left, top]) {
  const away = (at) => Math.abs(plot.valToPos(line.xs[at], "x") - left);
  const places = [...line.xs.keys()].filter((at) => isInView(plot, line.xs[at]));
  const near = places.filter((at) => away(at) <= REACH_PX && line.values[at] !== null);
  const distance = (at) => Math.hypot(away(at), plot.valToPos(line.values[at], "y") - top);
  const least = (candidates, measure) => candidates.reduce((a, b) => (measure(b) < measure(a) ? b : a), candidates[0]);
  const isCrowded = near.length > 1;
  return isCrowded ? least(near, distance) : least(places, away);
}

const isInView = (plot, x) => x >= plot.scales.x.min && x <= plot.scales.x.max;

function tipLine(line, at) {
  const value = line.values[at];
  const ends = line.lows?.[at] != null && ` (${number(line.lows[at])} to ${number(line.highs[at])})`;
  const smooth = line.smooth && value !== null && `, smoothed ${number(line.smooth[at], 4)}`;
  const name = line.name && `${line.name}, `;
  return [swatch(line), name, `step ${count(line.steps[at])}: `, value === null ? "no value" : number(value, 4), ends, smooth];
}

function swatch({ shade, dash }) {
  const svg = (name, attributes, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
  const stroke = svg("line", { x1: 0, y1: 4, x2: 26, y2: 4, stroke: shade, "stroke-width": 2, "stroke-dasharray": dash?.join(" ") });
  return svg("svg", { class: "swatch", width: 26, height: 8, "aria-hidden": true }, stroke);
}

// What the chart shows within the zoom, for those who cannot see it or cannot hit one step among thousands.
function extremes(lines, [from, to]) {
  let lowest, highest;
  for (const line of lines) {
    line.values.forEach((value, at) => {
      if (value === null || line.xs[at] < from || line.xs[at] > to) return;
      if (!lowest || value < lowest.value) lowest = { value, line, at };
      if (!highest || value > highest.value) highest = { value, line, at };
    });
  }
  if (!highest) return "No value in this range";
  if (lowest.value === highest.value) return `Always ${number(highest.value)}`;
  const text = ({ value, line, at }) => `${number(value)} at step ${count(line.steps[at])}${lines.length > 1 ? ` (${line.name})` : ""}`;
  return `Lowest ${text(lowest)}, highest ${text(highest)}`;
}

// `view` has the `axis`, the `zoom` as two values of x, and what to do `onZoom` and `onStep`.
function lineChart(title, lines, height, view) {
  const layers = lines.map(layersOf);
  const owners = layers.flatMap((own, index) => own.map((_, depth) => ({ line: lines[index], depth })));
  const columns = uPlot.join(layers.map((own, index) => [lines[index].xs, ...own.map(([, values]) => values)]));
  const bands = owners.flatMap(({ line, depth }, at) =>
    line.lows && depth === 1 ? [{ series: [at + 1, at + 2], fill: `${line.shade}22` }] : []);
  const pointed = new Map(); // The place in each line that is under the pointer.
  let pointer = [-1, -1]; // `plot.cursor` has it only after `dataIdx` has been asked.
  const move = (plot, left, top) => (pointer = [left, top]);

  function dataIdx(plot, series, nearest) {
    if (!series) return nearest;
    const { line, depth } = owners[series - 1];
    if (!depth) pointed.set(line, placeUnder(plot, line, pointer));
    const at = pointed.get(line);
    return at === undefined ? nearest : columns[0].indexOf(line.xs[at]);
  }

  function setCursor(plot) {
    const found = [...pointed].filter(([, at]) => at !== undefined);
    if (plot.cursor.left < 0 || !found.length) return hideTip();
    const corner = plot.over.getBoundingClientRect();
    showTip(corner.left + plot.cursor.left, corner.top + plot.cursor.top, found.map(([line, at]) => tipLine(line, at)));
  }

  const holder = tag("div", { class: "plot", role: "img", "aria-label": title });
  const plot = addPlot(holder, {
    height,
    padding: [8, 22, 0, 0],
    scales: { x: { time: false, range: () => view.zoom }, y: { range: valueRange } },
    axes: [axisOf(view.axis.format, { size: 22, space: 64, ...view.axis.ticks }), axisOf((y) => number(y, 4), { size: 54, space: 26 })],
    series: [{}, ...layers.flat().map(([options]) => ({ ...options }))],
    bands,
    cursor: { move, dataIdx },
    hooks: { setCursor: [setCursor] },
  }, columns, view.onZoom);

  let pressedAt;
  plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
  plot.over.addEventListener("mouseup", (event) => {
    if (event.button || !(Math.abs(event.clientX - pressedAt) < DRAG_PX)) return;
    const offset = ([line, at]) => Math.abs(plot.valToPos(line.values[at], "y") - plot.cursor.top);
    const [nearest] = [...pointed].filter(([, at]) => at !== undefined).sort((a, b) => offset(a) - offset(b));
    if (nearest) view.onStep(...nearest);
  });

  const named = lines.filter((line) => line.name);
  return card({ class: "chart" },
    tag("h3", {}, title),
    tag("div", { class: "extremes" }, extremes(lines, view.zoom)),
    holder,
    tag("div", { class: "legend" }, named.map((line) => tag("span", {}, swatch(line), line.name))));
}
