// The view of time: a few steps of one run as bars in lanes, and the curves of speed. A span is [kind, who, began, ended].

const LANES = {
  Groups: { sampling: colour(0), grading: colour(3), evaluating: "#9aa3b0" },
  Learner: { training: colour(1), publishing: colour(5), saving: colour(7) },
  Weights: { transfer: colour(2), loading: colour(4) },
};
const LANE_GAP_PX = 10;

// Spans that overlap go into rows of their own. Gives each span's row.
function stacked(spans) {
  const ends = [];
  return spans.map(([, , began, ended]) => {
    const free = ends.findIndex((end) => end <= began + 0.002);
    const level = free < 0 ? ends.length : free;
    ends[level] = ended;
    return level;
  });
}

// The bars are placed by their share of the axis, so they follow the chart's width.
function lane(name, kinds, spans, top, [start, end]) {
  const own = spans.filter(([kind]) => Object.hasOwn(kinds, kind)).sort((a, b) => a[2] - b[2]);
  const levels = stacked(own);
  const rows = levels.reduce((a, b) => Math.max(a, b), 0) + 1;
  const pitch = Math.min(rows > 1 ? 12 : 20, 140 / rows);
  const percent = (seconds) => `${(100 * seconds) / (end - start)}%`;
  const bars = own.map(([kind, who, began, ended], at) => tag("div", {
    class: "bar",
    style: `left:${percent(began - start)};width:${percent(ended - began)};top:${levels[at] * pitch}px;` +
      `height:${0.85 * pitch}px;background:${kinds[kind]}`,
    onmousemove: (event) => showTip(event.clientX, event.clientY, [`${kind}, ${who}: ${number(ended - began)} s`]),
    onmouseleave: hideTip,
  }));
  const height = Math.max(20, rows * pitch);
  const node = tag("div", { class: "lane", style: `top:${top}px;height:${height}px` }, faint(name), tag("div", {}, bars));
  return { node, bottom: top + height + LANE_GAP_PX };
}

function lanes(spans) {
  const first = spans.reduce((least, span) => Math.min(least, span[2]), Infinity);
  const last = spans.reduce((most, span) => Math.max(most, span[3]), first + 0.01);
  const zoom = [numberIn("began", first), numberIn("ended", last)];
  const seconds = zoom[0] < zoom[1] ? zoom : [first, last];
  let top = 0;
  const nodes = Object.entries(LANES).map(([name, kinds]) => {
    const { node, bottom } = lane(name, kinds, spans, top, seconds);
    top = bottom;
    return node;
  });

  const onZoom = (began, ended) => update({ began: began.toFixed(3), ended: ended.toFixed(3) }, true);
  const holder = tag("div", { class: "plot", id: "lanes", role: "img", "aria-label": "Timeline" });
  const plot = addPlot(holder, {
    height: top + 28,
    padding: [4, 20, 0, 64],
    scales: { x: { time: false, range: () => seconds } },
    axes: [axisOf((x) => `${count(x)} s`, { size: 24, space: 80 }), { show: false }],
    series: [{}, { show: false }],
  }, [[first, last], [0, 1]], onZoom);
  plot.over.append(...nodes);
  const kinds = Object.values(LANES).flatMap(Object.entries);
  return [holder, tag("div", { class: "legend" }, kinds.map(([kind, shade]) => tag("span", {}, dot(shade), kind)))];
}

function timeView() {
  const [account, chooser, timeline, curves] = [tag("div"), tag("span"), tag("div"), tag("div")];
  const unzoomed = { began: null, ended: null };
  return {
    nodes: [
      account,
      card({}, controls(tag("h3", {}, "Timeline"), runMenu({ window: null, ...unzoomed }), chooser,
        button("unzoom", "Zoom out", () => update(unzoomed))), timeline),
      chartControls(),
      curves,
    ],
    refresh() {
      const run = chosenRun();
      const time = run.findings.find((finding) => finding.kind === "time");
      region(account, time, () => time && card({}, tag("p", {}, time.text), time.remedy && remark(prose(time.remedy))));

      const windows = source.windows(run);
      const label = (n) => `${count(n * data.windowSteps + 1)} to ${count(Math.min(run.step, (n + 1) * data.windowSteps))}`;
      region(chooser, [run.name, run.step], () =>
        menu("Steps", "window", [["", "the latest"], ...windows.map((n) => [n, label(n)])], unzoomed));

      const window = windows.includes(numberIn("window")) ? numberIn("window") : windows.at(-1);
      region(timeline, [data.version, run.name, window, state.began, state.ended], async () => {
        const shown = window !== undefined && (await source.timeline(run, window));
        if (!shown) return remark("No step has finished yet.");
        const steps = shown.first === shown.last ? `Step ${shown.first}` : `Steps ${count(shown.first)} to ${count(shown.last)}`;
        return [tag("p", { id: "advice" }, `${steps}: ${shown.sentence}`), lanes(shown.spans)];
      });
      chartRegion(curves, () => charts(TIMING, 160));
    },
  };
}
