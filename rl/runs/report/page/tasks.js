// The view of held-out tasks: which were gained and lost between two evaluations, and one task through all of them.
// A task's `at` has, for each step, its mean reward and its group's line.

const CHANGES = { gained: "good", lost: "bad", unchanged: "faint" };

const scoreAt = (task, step) => task.at[step]?.[0] ?? null;

function changeOf(task, before, after) {
  const [old, now] = [scoreAt(task, before), scoreAt(task, after)];
  if (old === null || now === null) return "unscored";
  return now > old ? "gained" : now < old ? "lost" : "unchanged";
}

// A cell for each evaluation, as dark as the score is high among the environment's.
function historyOf(task, steps, [low, high]) {
  const cells = steps.map((step) => {
    const score = scoreAt(task, step);
    const strength = score === null ? 0 : 0.12 + (0.88 * (score - low)) / (high - low);
    return tag("i", { title: `step ${step}: ${number(score)}`, style: `background:rgba(47, 111, 222, ${strength})` });
  });
  return tag("div", { class: "history" }, cells);
}

function taskList(tasks, chosen, steps, before, after, detail) {
  const scores = tasks.flatMap((task) => steps.map((step) => scoreAt(task, step) ?? 0));
  const span = [scores.reduce((a, b) => Math.min(a, b), 0), scores.reduce((a, b) => Math.max(a, b), -Infinity)];
  if (span[1] <= span[0]) span[1] = span[0] + 1;
  const rows = onPage(tasks).map((task, at) => {
    const change = changeOf(task, before, after);
    const line = row([chip(change, CHANGES[change]), fromTo(scoreAt(task, before), scoreAt(task, after), before === after), historyOf(task, steps, span)]);
    line.append(previewCell(task.asked));
    return choosable(line, `task-${at}`, task === chosen, (event) => {
      update({ task: task.task });
      reveal(detail, event);
    });
  });
  const first = pageNumber() * PAGE;
  const text = rows.length ? `${count(first + 1)} to ${count(first + rows.length)} of ${counted(tasks.length, "task")}` : "No task matches";
  return [
    rows.length > 0 && table(["Change", "Score", "Each evaluation", "Prompt"], rows),
    pager(pageNumber(), first + PAGE < tasks.length, tag("span", { id: "count", class: "faint", role: "status" }, text)),
  ];
}

// Evaluations use the same seeds, so samples correspond. This is the one whose reward moved furthest, the way the mean did.
function tellingSample([before, after]) {
  if (!after) return 0;
  const gains = after.episodes.map((episode, at) => episode.reward - (before.episodes[at]?.reward ?? episode.reward));
  const isLoss = gains.reduce((a, b) => a + b) < 0;
  return gains.indexOf(isLoss ? Math.min(...gains) : Math.max(...gains));
}

async function taskPane(run, task, steps, before, after) {
  const shown = [...new Set([before, after])].filter((step) => task.at[step]);
  const outcomes = await Promise.allSettled(shown.map((step) => source.group(run, "eval", step, task.at[step][1])));
  const groups = outcomes.map((outcome) => outcome.value).filter(Boolean);
  const choices = steps.filter((step) => task.at[step]).map((step) =>
    tag("button", { id: `evaluation-${step}`, "aria-pressed": String(shown.includes(step)), onclick: () => update({ after: step }) },
      tag("b", {}, number(scoreAt(task, step))), faint(`step ${count(step)}`)));
  const shade = shading(groups);
  const sides = outcomes.map(({ value: group, reason }, at) => {
    const step = shown[at];
    if (!group) return tag("div", {}, tag("h3", {}, `Step ${count(step)}`), remark(reason.message));
    const place = Math.min(tellingSample(groups), group.episodes.length - 1);
    const samples = { view: "episodes", split: "eval", stepFrom: step, stepTo: step, episode: keyOf({ step, group, place }) };
    const more = group.episodes.length > 1 && [`, sample ${place + 1} of `, linkTo(samples, String(group.episodes.length))];
    return tag("div", {}, tag("h3", {}, `Step ${count(step)}`, more), episodeCard(group, place, shade, "eval"));
  });
  return [
    tag("h3", {}, `${task.env}, task ${task.task}`),
    groups.length > 0 && taskOf(groups[0]),
    tag("div", { class: "members", role: "group", "aria-label": "Evaluations" }, faint("Evaluations"), choices),
    controls(shadeMenu(), tag("span", { class: "legend" }, shade.legend)),
    tag("div", { class: "side-by-side" }, sides),
  ];
}

function tasksView() {
  const [filters, tally] = [tag("div"), tag("p", { id: "tally" })];
  const [list, detail] = [card({ id: "tasks" }), card({ id: "followed", class: "detail", hidden: true })];
  const unchosen = { page: null, task: null };

  async function draw(run, isCurrent) {
    const everyTask = await source.evaluations(run);
    if (!isCurrent()) return null;
    const envs = [...new Set(everyTask.map((task) => task.env))];
    const env = envs.includes(state.env) ? state.env : envs[0];
    const own = everyTask.filter((task) => task.env === env);
    const steps = [...new Set(own.flatMap((task) => Object.keys(task.at)))].map(Number).sort((a, b) => a - b);
    const stepIn = (name, otherwise) => (steps.includes(numberIn(name)) ? numberIn(name) : otherwise);
    const [before, after] = [stepIn("before", steps[0]), stepIn("after", steps.at(-1))];

    const stepOptions = steps.map((step) => [step, `step ${count(step)}`]);
    region(filters, [run.name, envs, steps], () => controls(
      runMenu({ ...unchosen, env: null, before: null, after: null }),
      envs.length > 1 && menu("Environment", "env", envs.map((name) => [name, name]), unchosen),
      steps.length > 0 && [
        menu("Before", "before", [["", "the first"], ...stepOptions], { page: null }),
        menu("After", "after", [["", "the latest"], ...stepOptions], { page: null }),
        menu("Show", "change", [["", "all"], ...Object.keys(CHANGES).map((name) => [name, name])], unchosen),
      ]));

    const byChange = Map.groupBy(own, (task) => changeOf(task, before, after));
    const counts = Object.entries(CHANGES).map(([name, tone], at) =>
      [at > 0 && ", ", tag("b", { class: tone }, `${count(byChange.get(name)?.length ?? 0)} ${name}`)]);
    show(tally, steps.length > 1 && [`From step ${count(before)} to step ${count(after)}: `, counts, "."]);

    const wanted = ["lost", "gained", "unchanged", "unscored"].filter((name) => !state.change || name === state.change);
    const tasks = wanted.flatMap((name) => byChange.get(name) ?? []);
    const chosen = own.find((task) => task.task === state.task) ?? onPage(tasks)[0];
    detail.hidden = !chosen;
    region(detail, [run.name, run.rewinds, env, chosen?.task, steps, before, after, state.shade], () => chosen && taskPane(run, chosen, steps, before, after));
    return own.length ? taskList(tasks, chosen, steps, before, after, detail) : remark("This run has no held-out episodes.");
  }

  return {
    nodes: [filters, tally, tag("div", { class: "panes" }, list, detail)],
    refresh() {
      const run = chosenRun();
      region(list, [state, run.name, run.rewinds, run.evals.length], (isCurrent) => draw(run, isCurrent));
    },
  };
}
