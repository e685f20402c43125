// The summary, the comparison and the events; and the order in which the page is drawn.

const STATUS = { finished: "good", running: "good", failed: "bad", interrupted: "bad", stopped: "warn" };
const lastScores = (run) => new Map(run.evals.map((line) => [line.env, line]));

function showRuns() {
  const figure = (name, value) => tag("div", {}, tag("span", { class: "faint" }, name), tag("b", {}, value));
  show(find("#runs"), data.runs.map((run, index) => tag("div", { class: "card run" },
    tag("div", {},
      tag("h3", {}, data.runs.length > 1 && dot(colour(index)), run.name, chip(run.status, STATUS[run.status])),
      tag("div", { class: "faint" }, [run.model, run.hardware].filter(Boolean).join(" \u00b7 "))),
    [...lastScores(run)].map(([env, last]) => {
      const first = run.evals.find((line) => line.env === env);
      return figure(`Held-out ${env}`, [first !== last && `${number(first.score)} \u2192 `, number(last.score)]);
    }),
    figure("Step", run.steps ? `${count(run.step)} of ${count(run.steps)}` : count(run.step)),
    figure("Time", duration(run.elapsed)),
    figure("Episodes", count(run.episodes.total)),
    figure("Events", tag("span", { class: run.eventCount ? "warn" : "good" }, run.eventCount || "none")),
    run.error && tag("pre", { class: "bad" }, run.error))));
}

function showComparison({ settings, differences }) {
  const envs = new Set(data.runs.flatMap((run) => run.evals.map((line) => line.env)));
  const scores = [...envs].map((env) => [`Held-out ${env}`, ...data.runs.map((run, index) => {
    const last = lastScores(run).get(env), against = differences.find(([at, name]) => at === index && name === env);
    return last && [`${number(last.score)} at step ${last.step}`, against && tag("div", { class: "faint" }, against[2])];
  })]);
  find("#comparison").hidden = false;
  find("#comparison").append(tag("div", { class: "card" },
    table(["", ...data.runs.map((run, index) => [dot(colour(index)), run.name])], [...scores, ...settings].map(row)),
    tag("p", { class: "faint" }, "Differences are from the first run, paired by task, and corrected for their number. They do not cover the luck of a run's seed.")));
}

function showEvents() {
  const rows = data.runs.flatMap((run) => run.events.toReversed().map((event) => row([
    data.runs.length > 1 ? `${run.name}, ${event.step}` : event.step,
    chip(event.kind.replace("_", " "), event.kind === "scale" ? "" : "warn"),
    [event.text, event.examples.length > 0 && tag("details", {}, tag("summary", { class: "faint" }, "Examples"), event.examples.map((text) => tag("pre", {}, text)))],
  ])));
  show(find("#events"), rows.length ? tag("div", { class: "card" }, table(["Step", "Event", ""], rows),
    tag("div", { class: "faint" }, "Where a step was undone and trained again, the curves show the second time.")) :
    tag("p", { class: "good" }, "No restart, rollback, weight mismatch or alarm."));
}

async function start() {
  document.title = `${data.runs.map((run) => run.name).join(", ")} \u00b7 Inflight`;
  find("footer").textContent = `As of ${data.written}. Where a curve is smoothed, the faint line is the figure itself.`;
  showRuns();
  for (const { name, table: [head, ...stages] } of data.pipelines) {
    find("#pipelines").hidden = false;
    find("#pipelines").append(tag("div", { class: "card" }, tag("h3", {}, name), table(head, stages.map(row))));
  }
  if (data.comparison) showComparison(data.comparison);
  showEvents();
  setUpBrowser();
  const hasTimeline = setUpTimeline(), draw = () => Promise.all([drawCharts(), hasTimeline && drawTimeline()]);
  find("#axis").addEventListener("change", drawCharts);
  addEventListener("resize", draw);
  await Promise.all([draw(), filterEpisodes()]);
  document.body.dataset.ready = "yes";
}
start();
