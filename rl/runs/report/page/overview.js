// The first screen: what was trained, on what, with what result, and what needs attention.

const STATUS = { finished: "good", running: "good", failed: "bad", interrupted: "bad", stopped: "warn" };

// Our own sentences mark commands with backticks.
const prose = (text) => text.split("`").map((part, at) => (at % 2 ? tag("code", {}, part) : part));
const headline = (name, value, below) => tag("div", {}, faint(name), tag("b", {}, value), below && faint(below));
const interval = (line) => line.ci_low != null && `95% interval ${number(line.ci_low)} to ${number(line.ci_high)}`;
const fromTo = (first, last, isOne) => (isOne ? number(last) : `${number(first)} \u2192 ${number(last)}`);

function results(run) {
  const heldOut = [...Map.groupBy(run.evals, (line) => line.env)].map(([env, lines]) =>
    headline(`Held-out ${env}${lines[0].unit === "score" ? "" : `, ${lines[0].unit}`}`,
      fromTo(lines[0].score, lines.at(-1).score, lines.length === 1), interval(lines.at(-1))));
  const [name, key] = run.curves.values.reward ? ["Training reward", "reward"] : ["Loss", "loss"];
  const values = (run.curves.values[key] ?? []).filter((value) => value !== null);
  const width = Math.max(1, Math.min(10, Math.floor(values.length / 4))); // One step's figure is mostly noise.
  const mean = (own) => own.reduce((a, b) => a + b) / own.length;
  const training = values.length > 0 && headline(
    name,
    fromTo(mean(values.slice(0, width)), mean(values.slice(-width)), values.length === 1),
    values.length > 1 && `first and last ${width > 1 ? `${width} steps` : "step"}`);
  return [heldOut, training];
}

function attention(run) {
  const problems = run.findings.filter((finding) => finding.kind !== "time");
  const item = (tone, finding, action) => tag("li", { class: `finding ${tone}`, "data-kind": finding.kind },
    tag("span", {}, finding.text), " ", faint(prose(finding.remedy)), " ", linkTo({ run: run.name, ...finding.look }, action));
  const nameOf = (kind) => (kind === "failure" ? "new kind of failure" : kind.replace("_", " "));
  const incidents = Object.entries(run.incidents).map(([kind, times]) => `${nameOf(kind)} (${count(times)})`);
  const notices = [
    run.error && tag("li", { class: "finding grave" }, tag("pre", { class: "bad" }, run.error)),
    run.status === "interrupted" && tag("li", { class: "finding grave" }, "The run was killed. Repeat its command to resume."),
    problems.map((finding) => item("problem", finding, "Show")),
    incidents.length > 0 && tag("li", { class: "finding problem" }, `Events, listed below: ${incidents.join(", ")}.`),
  ].flat().filter(Boolean);
  return tag("ul", { class: "findings" },
    notices.length ? notices : run.step > 0 && tag("li", { class: "finding fine" }, "Nothing needs attention."),
    run.findings.filter((finding) => finding.kind === "time").map((finding) => item("", finding, "Timeline")));
}

function runCard(run, index) {
  const fact = (name, value) => value?.length > 0 && [tag("dt", {}, name), tag("dd", {}, value)];
  return card({ class: "run" },
    tag("div", { class: "top" },
      tag("div", {},
        tag("h2", {}, data.runs.length > 1 && dot(colour(index)), run.name, chip(run.status, STATUS[run.status])),
        tag("dl", {},
          fact("Model", run.model),
          fact("Method", [run.method, run.hardware && faint(` \u00b7 ${run.hardware}`), " ", linkTo({ view: "recipe", run: run.name }, "Recipe")]),
          fact("Data", run.data.map((line) => tag("div", {}, line))))),
      tag("div", { class: "headlines" },
        results(run),
        headline("Step", count(run.step), run.steps && `of ${count(run.steps)}`),
        headline("Time", duration(run.elapsed), run.episodeCount > 0 && counted(run.episodeCount, "episode")))),
    attention(run));
}

function comparison({ settings, differences }) {
  const envs = new Set(data.runs.flatMap((run) => run.evals.map((line) => line.env)));
  const scores = [...envs].map((env) => [`Held-out ${env}`, ...data.runs.map((run, index) => {
    const last = run.evals.findLast((line) => line.env === env);
    const against = differences.find(([at, name]) => at === index && name === env);
    return last && [`${number(last.score)} at step ${last.step}`, against && tag("div", { class: "faint" }, against[2])];
  })]);
  return card({ id: "comparison" },
    tag("h3", {}, "How do the runs differ?"),
    table(["", ...data.runs.map((run, index) => [dot(colour(index)), run.name])], [...scores, ...settings].map(row)),
    settings.length === 0 && remark("Their recipes are the same."),
    remark("Differences are from the first run, paired by task, and corrected for their number. They do not cover the luck of a run's seed."));
}

function events() {
  const rows = data.runs.flatMap((run) => run.events.toReversed().map((event) => row([
    data.runs.length > 1 ? `${run.name}, ${event.step}` : event.step,
    chip(event.kind.replace("_", " "), event.isOrdinary ? "" : "warn"),
    [event.text, event.details.length > 0 && folded("Details", event.details.map((text) => tag("pre", {}, text)))],
  ])));
  const unlisted = data.runs.reduce((sum, run) => sum + run.eventCount - run.events.length, 0);
  return rows.length > 0 && card({ id: "events" },
    tag("h3", {}, "Events"),
    table(["Step", "Event", "What happened"], rows),
    unlisted > 0 && remark(`${count(unlisted)} earlier events are only in events.jsonl.`));
}

function overviewView() {
  const [tables, runs, curves, log] = [tag("div"), tag("div"), tag("div"), tag("div")];
  return {
    nodes: [tables, runs, curves, log],
    refresh() {
      region(tables, [data.pipelines, data.comparison], () => [
        data.pipelines.map(({ name, table: [head, ...stages] }) =>
          card({ class: "pipeline" }, tag("h2", {}, name), table(head, stages.map(row)))),
        data.comparison && comparison(data.comparison),
      ]);
      region(runs, [data.version, addressOfView({})], () => data.runs.map(runCard));
      const picks = data.runs.some((run) => run.curves.values.reward) ? LEARNING : { ...LEARNING, Loss: figure("loss") };
      chartRegion(curves, () => {
        const drawn = charts(picks, 220, true);
        return drawn && [drawn, (state.from || state.to) && button("whole", "Whole run", () => update({ from: null, to: null }))];
      });
      region(log, data.runs.map((run) => run.eventCount), events);
    },
  };
}
