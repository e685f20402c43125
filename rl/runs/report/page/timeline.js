// A few steps of one run, as bars in lanes. A span is [kind, who, began, ended].

const LANES = {
  Groups: { sampling: colour(0), grading: colour(3), evaluating: "#9aa3b0" },
  Learner: { training: colour(1), publishing: colour(5), saving: colour(7) },
  Weights: { transfer: colour(2), loading: colour(4) },
};

// Spans that overlap go into rows of their own.
function stacked(spans) {
  const ends = [];
  const placed = spans.toSorted((a, b) => a[2] - b[2]).map((span) => {
    let level = ends.findIndex((end) => end <= span[2] + 0.002);
    if (level < 0) level = ends.length;
    ends[level] = span[3];
    return [span, level];
  });
  return [placed, Math.max(1, ends.length)];
}

async function drawTimeline() {
  const [index, at] = find("#window").value.split(",").map(Number), run = data.runs[index];
  const spans = await blob(run.windows[at].blob), holder = find("#lanes");
  const start = Math.min(...spans.map((span) => span[2])), end = Math.max(start + 0.01, ...spans.map((span) => span[3]));
  const left = 64, width = holder.clientWidth, x = (seconds) => left + ((seconds - start) / (end - start)) * (width - left - 8);
  let top = 4;
  const lanes = Object.entries(LANES).map(([name, kinds]) => {
    const [placed, rows] = stacked(spans.filter((span) => span[0] in kinds));
    const pitch = Math.min(rows > 1 ? 12 : 20, 120 / rows), height = Math.max(20, rows * pitch), y = top;
    top += height + 10;
    return [
      shape("text", { x: 0, y: y + height / 2 + 4 }, name),
      placed.map(([[kind, who, began, ended], level]) => shape("rect", {
        x: x(began), y: y + level * pitch, width: Math.max(1, x(ended) - x(began) - 0.5), height: pitch * 0.85, rx: 1.5,
        fill: kinds[kind],
        onmousemove: (event) => tip(event, `${kind}, ${who}: ${number(ended - began)} s`),
        onmouseleave: (event) => tip(event),
      })),
    ];
  });
  const axis = spans.length ? ticks(start, end, 10) : [];
  show(holder,
    shape("svg", { height: top + 14, role: "img", "aria-label": "Timeline" },
      axis.map((seconds) => [
        shape("line", { class: "grid", x1: x(seconds), x2: x(seconds), y1: 0, y2: top - 4 }),
        shape("text", { x: x(seconds), y: top + 9, "text-anchor": "middle" }, `${count(seconds)} s`),
      ]),
      lanes),
    legend(Object.values(LANES).flatMap(Object.entries)));
  show(find("#advice"), run.advice);
}

function setUpTimeline() {
  const options = data.runs.flatMap((run, index) =>
    run.windows.map(({ label }, at) => [`${index},${at}`, data.runs.length > 1 ? `${run.name}, ${label}` : label]));
  find("#timeline").hidden = !options.length;
  show(find("#timeline"),
    tag("div", { class: "controls" }, tag("h3", {}, "Timeline"), menu("window", options, drawTimeline), tag("span", { id: "advice", class: "faint" })),
    tag("div", { id: "lanes" }));
  find("#window").selectedIndex = Math.min(1, options.length - 1); // The first window holds the start-up.
  return options.length > 0;
}
