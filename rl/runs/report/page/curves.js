// Which figures are charted, and against what.

const WHOLE_TICKS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
const AXES = {
  step: { of: (curves) => curves.step, format: (x) => number(x, 6), ticks: { incrs: WHOLE_TICKS } },
  minutes: { of: (curves) => curves.seconds.map((seconds) => seconds / 60), format: (x) => number(x, 5) },
  tokens: { of: (curves) => curves.tokens, format: (x) => number(x, 5), ticks: { incrs: WHOLE_TICKS } },
};
const DASHES = [undefined, [7, 4], [2, 3], [9, 3, 2, 3]];
const axisName = () => (Object.hasOwn(AXES, state.x) ? state.x : "step");

// Each of these gives one run's lines of a chart.
function named(keys) {
  return (run) => Object.entries(keys).flatMap(([name, key]) => {
    const values = run.curves.values[key];
    if (!Array.isArray(values)) return [];
    const width = numberIn("smooth", 1);
    const smooth = width > 1 && smoothed(values, width);
    return [{ name, values, smooth, steps: run.curves.step, xs: AXES[axisName()].of(run.curves) }];
  });
}

const figure = (key) => named({ "": key });

function matching(pattern) {
  return (run) => {
    const found = Object.keys(run.curves.values).map((key) => key.match(pattern)).filter(Boolean);
    return named(Object.fromEntries(found.map(([key, ...parts]) => [parts.join(": "), key])))(run);
  };
}

// `has` chooses among the lines of evals.jsonl.
function heldOut(run, has = () => true) {
  const tokensAt = (step) => run.curves.tokens[run.curves.step.indexOf(step)] ?? 0;
  return [...Map.groupBy(run.evals.filter(has), (line) => line.env)].map(([name, rows]) => {
    const column = (key) => rows.map((line) => line[key] ?? null);
    const steps = column("step");
    const xs = AXES[axisName()].of({ step: steps, seconds: column("elapsed_s"), tokens: steps.map(tokensAt) });
    return { name, steps, xs, values: column("score"), lows: column("ci_low"), highs: column("ci_high"), split: "eval" };
  });
}

const inNats = (line) => ["log-probability", "negative KL"].includes(line.unit);
const LEARNING = {
  "Held-out score, with its 95% interval": (run) => heldOut(run, (line) => !inNats(line)),
  "Held-out log-probability or negative KL, nats a token": (run) => heldOut(run, inNats),
  "Training reward": matching(/^envs\/([^/]*)\/reward$/),
};
const SECTIONS = {
  "Is it learning?": {
    ...LEARNING,
    "Each grader's score": matching(/^envs\/([^/]*)\/graders\/(.*)$/),
    "Loss": figure("loss"),
    "Accuracy on pairs": figure("accuracy"),
    "KL to the teacher, nats": figure("teacher_kl"),
  },
  "What are the episodes like?": {
    "Tokens in an episode": matching(/^envs\/([^/]*)\/mean_tokens$/),
    "Share cut off": matching(/^envs\/([^/]*)\/truncated$/),
    "Tool calls in an episode": matching(/^envs\/([^/]*)\/mean_tool_(calls|errors)$/),
    "Entropy, nats": named({ sampled: "sampled_entropy", trained: "entropy" }),
    "Share of groups tied": matching(/^tied_share\/(.*)$/),
    "Number of groups tied or dropped": named({ tied: "tied_groups", dropped: "dropped_groups" }),
    "Faulty episodes": named({ "left out": "failed_episodes", "broke a grader": "reply_faults" }),
  },
  "Is the update healthy?": {
    "Gradient norm": figure("grad_norm"),
    "Critic's loss": figure("value_loss"),
    "KL from the reference, nats": figure("kl"),
    "Log-probability gap, nats": figure("logprob_gap"),
    "Share of tokens clipped": figure("clipped"),
    "Staleness, steps": named({ oldest: "staleness_max", mean: "staleness_mean" }),
    "Learning rate": figure("lr"),
  },
};
const TIMING = {
  "Seconds a step": named({ all: "step_s", training: "train_s" }),
  "Tokens a second, over ten steps": figure("tokens_per_s"),
  "Share of time spent waiting": named({ learner: "wait_s_share", engines: "engine_idle_s_share" }),
  "Bytes of weights sent": figure("weight_bytes"),
};

// Several runs differ by colour, and a run's own lines then by dashes.
function linesOf(pick) {
  const areSeveral = data.runs.length > 1;
  const lines = data.runs.flatMap((run) => pick(run).map((line) => ({ ...line, run })));
  const names = [...new Set(lines.map((line) => line.name))];
  return lines.map((line) => {
    const kind = names.indexOf(line.name);
    return {
      ...line,
      name: [...new Set([areSeveral && line.run.name, line.name])].filter(Boolean).join(", "),
      shade: colour(areSeveral ? data.runs.indexOf(line.run) : kind),
      dash: DASHES[(areSeveral ? kind : Math.floor(kind / COLOURS.length)) % DASHES.length],
    };
  });
}

function chartView() {
  const axis = AXES[axisName()];
  const ends = data.runs.flatMap((run) => [axis.of(run.curves).at(-1), ...heldOut(run).map((line) => line.xs.at(-1))]);
  const end = Math.max(0, ...ends.filter(Number.isFinite)) || 1;
  const zoom = [numberIn("from", 0), numberIn("to", end)].sort((a, b) => a - b);
  const round = (x, towards) => (axis.ticks ? towards(x) : Number(x.toFixed(3)));
  return {
    axis,
    zoom: zoom[0] < zoom[1] ? zoom : [0, end],
    onZoom: (from, to) => update({ from: round(from, Math.floor), to: round(to, Math.ceil) }, true),
    onStep(line, at) {
      const step = line.steps[at];
      location.hash = addressOfView({ view: "episodes", run: line.run.name, split: line.split, stepFrom: step, stepTo: step });
    },
  };
}

// A figure that is zero throughout is named instead of drawn, unless `keepsZero`.
function charts(picks, height, keepsZero = false) {
  const all = Object.entries(picks).map(([title, pick]) => [title, linesOf(pick)]).filter(([, lines]) => lines.length);
  const isZero = ([, lines]) => !keepsZero && lines.every((line) => line.values.every((value) => !value));
  const zero = all.filter(isZero).map(([title]) => title.split(",")[0].toLowerCase());
  const view = chartView();
  const drawn = all.filter((chart) => !isZero(chart)).map(([title, lines]) => lineChart(title, lines, height, view));
  return all.length > 0 && [
    tag("div", { class: "charts" }, drawn),
    zero.length > 0 && remark(`Zero throughout: ${zero.join(", ")}.`),
  ];
}

function chartControls() {
  const widths = [["", "none"], ...[5, 25, 101].map((width) => [width, `${width} steps`])];
  return controls(
    menu("Across", "x", [["", "steps"], ["minutes", "minutes"], ["tokens", "tokens"]], { from: null, to: null }),
    menu("Smoothing", "smooth", widths),
    range("Zoom", "from", "to"),
    button("whole", "Whole run", () => update({ from: null, to: null })),
    faint("Drag across a chart to zoom. Click a step to read its episodes."));
}

function chartRegion(node, draw, more = null) {
  region(node, [data.version, state.x, state.from, state.to, state.smooth, more], () => draw() || remark("No figures yet."));
  removeOldPlots();
}

function curvesView() {
  const [chooser, chosen, sections] = [tag("span"), tag("div"), tag("div")];
  const bar = chartControls();
  bar.insertBefore(chooser, bar.lastChild);
  return {
    nodes: [bar, chosen, sections],
    refresh() {
      const keys = [...new Set(data.runs.flatMap((run) => Object.keys(run.curves.values)))].sort();
      region(chooser, keys, () => menu("Any figure", "figure", [["", "none"], ...keys.map((key) => [key, key])]));
      chosen.hidden = !keys.includes(state.figure);
      chartRegion(chosen, () => !chosen.hidden && charts({ [state.figure]: figure(state.figure) }, 260, true), state.figure);
      chartRegion(sections, () => {
        const drawn = Object.entries(SECTIONS).map(([title, picks], at) => [title, charts(picks, 160, at === 0)]);
        const filled = drawn.filter(([, own]) => own);
        return filled.length > 0 && filled.map(([title, own]) => [tag("h2", {}, title), own]);
      });
    },
  };
}
