// Line charts. A point is [step, seconds, value], and for an evaluation the ends of its interval too.

function ticks(low, high, wanted, least = 0) {
  const rough = Math.max((high - low) / wanted, least), unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999), found = [];
  for (let n = Math.ceil(low / gap - 1e-9); n * gap <= high + gap * 1e-9; n++) found.push(Number((n * gap).toPrecision(10)));
  return found;
}

function smoothed(points) {
  const reach = Math.round(points.length / 25);
  return points.map((point, at) => {
    const near = points.slice(Math.max(0, at - reach), at + reach + 1);
    return [point[0], point[1], near.reduce((sum, other) => sum + other[2], 0) / near.length];
  });
}

function valueRange(points) {
  const values = points.flatMap((point) => point.slice(2)).filter(Number.isFinite);
  let low = Math.min(...values), high = Math.max(...values);
  if (low > 0 && low < 0.6 * high) low = 0;
  const margin = high - low > 1e-6 * Math.abs(high) ? 0.05 * (high - low) : Math.abs(high) / 4 || 1;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

function drawChart(card, series, height) {
  const byTime = find("#axis").value === "1", across = (point) => (byTime ? point[1] / 60 : point[0]);
  const points = series.flatMap((line) => line.points), [low, high] = valueRange(points);
  const width = card.clientWidth - 28, left = 44, bottom = height - 20, end = Math.max(...points.map(across)) || 1;
  const x = (value) => left + (value / end) * (width - left - 6);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - 8);
  const path = (own, column = 2) => own.map((point) => `${x(across(point)).toFixed(1)},${y(point[column]).toFixed(1)}`);
  const stroke = (own, shade, more) =>
    shape("polyline", { points: path(own).join(" "), fill: "none", stroke: shade, "stroke-linejoin": "round", ...more });

  const marks = series.map(({ points: own, shade, dash }) => {
    const bounded = own.filter((point) => Number.isFinite(point[3])), isNoisy = own.length >= 15 && !bounded.length;
    const band = [...path(bounded, 3), ...path(bounded, 4).reverse()].join(" ");
    return [
      bounded.length > 0 && shape("polygon", { points: band, fill: shade, opacity: 0.13 }),
      isNoisy && stroke(own, shade, { opacity: 0.28 }),
      stroke(isNoisy ? smoothed(own) : own, shade, { "stroke-width": 2, "stroke-dasharray": dash }),
      !isNoisy && own.map((point) => shape("circle", { cx: x(across(point)), cy: y(point[2]), r: 2.5, fill: shade })),
    ];
  });
  const onmousemove = (event) => {
    const at = event.clientX - event.currentTarget.getBoundingClientRect().left;
    tip(event, ...series.map((line) => {
      const [step, , value, from, to] = line.points.reduce((a, b) => (Math.abs(x(across(b)) - at) < Math.abs(x(across(a)) - at) ? b : a));
      const ends = Number.isFinite(from) ? ` (${number(from)} to ${number(to)})` : "";
      return [dot(line.shade), `${line.name ? `${line.name}, ` : ""}step ${Math.round(step)}: ${number(value, 4)}${ends}`];
    }));
  };
  card.append(
    shape("svg", { height, role: "img", "aria-label": card.firstChild.textContent, onmousemove, onmouseleave: (event) => tip(event) },
      ticks(low, high, height / 30).map((value) => [
        shape("line", { class: "grid", x1: left, x2: width, y1: y(value), y2: y(value) }),
        shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, number(value, 4)),
      ]),
      ticks(0, end, 6, byTime ? 0 : 1).map((value) => shape("text", { x: x(value), y: height - 4, "text-anchor": "middle" }, number(value))),
      marks),
    legend(series.filter((line) => line.name).map((line) => [line.name, line.shade])),
  );
}

// `pick` gives one run's lines as [name, points]. Several runs differ by colour, and a run's own lines then by dashes.
function seriesOf(pick) {
  const several = data.runs.length > 1;
  return data.runs.flatMap((run, index) => {
    const own = pick(run).filter(([, points]) => points?.length);
    return own.map(([name, points], at) => ({
      points,
      name: [several && run.name, name].filter(Boolean).join(", "),
      shade: colour(several ? index : at),
      dash: several && [null, "6 3", "2 3", "10 3 2 3"][at % 4],
    }));
  });
}

const curve = (key) => (run) => [["", run.curves[key]]];
const named = (keys) => (run) => Object.entries(keys).map(([name, key]) => [name, run.curves[key]]);
const matching = (pattern) => (run) =>
  Object.entries(run.curves).filter(([key]) => pattern.test(key)).map(([key, points]) => [key.match(pattern).slice(1).join(": "), points]);
const heldOut = (run) =>
  [...Map.groupBy(run.evals, (line) => line.env)].map(([env, lines]) =>
    [env, lines.map((line) => [line.step, line.elapsed_s, line.score, line.ci_low, line.ci_high])]);

const CHARTS = {
  learning: {
    "Held-out score, with its 95% interval": heldOut,
    "Training reward": matching(/^envs\/([^/]*)\/reward$/),
    "Each grader's score": matching(/^envs\/([^/]*)\/graders\/(.*)$/),
  },
  health: {
    "Tokens in an episode": matching(/^envs\/([^/]*)\/mean_tokens$/),
    "Share cut off": matching(/^envs\/([^/]*)\/truncated$/),
    "Entropy, nats": named({ sampled: "sampled_entropy", trained: "entropy" }),
    "Loss": curve("loss"),
    "Critic's loss": curve("value_loss"),
    "Gradient norm": curve("grad_norm"),
    "KL from the reference, nats": curve("kl"),
    "Log-probability gap, nats": curve("logprob_gap"),
    "Share of tokens clipped": curve("clipped"),
    "Staleness, steps": named({ oldest: "staleness_max", mean: "staleness_mean" }),
    "Groups tied or dropped": named({ tied: "tied_groups", dropped: "dropped_groups" }),
    "Faulty episodes": named({ "left out": "failed_episodes", "broke a grader": "reply_faults" }),
    "Learning rate": curve("lr"),
  },
  time: {
    "Seconds a step": named({ all: "step_s", training: "train_s" }),
    "Tokens a second": curve("tokens_per_s"),
    "Share of time spent waiting": named({ learner: "wait_s_share", engines: "engine_idle_s_share" }),
    "Bytes of weights sent": curve("weight_bytes"),
  },
};

function drawCharts() {
  for (const [section, charts] of Object.entries(CHARTS)) {
    const all = Object.entries(charts).map(([title, pick]) => [title, seriesOf(pick)]).filter(([, series]) => series.length);
    const isZero = ([, series]) => section !== "learning" && series.every((line) => line.points.every((point) => !point[2]));
    const drawn = all.filter((chart) => !isZero(chart)), zero = all.filter(isZero).map(([title]) => title.split(",")[0].toLowerCase());
    const cards = drawn.map(([title]) => tag("div", { class: "card" }, tag("h3", {}, title)));
    const remark = all.length ? zero.length > 0 && `Zero throughout: ${zero.join(", ")}.` : "No figures yet.";
    show(find(`#${section} .charts`), cards, remark && tag("div", { class: "faint", style: "grid-column:1/-1" }, remark));
    drawn.forEach(([, series], at) => drawChart(cards[at], series, section === "learning" ? 200 : 140));
  }
}
