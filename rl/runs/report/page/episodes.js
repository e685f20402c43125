// The view of episodes: filters, the list of those that match, and beside it the chosen one's group.

const PROGRESS_MS = 300;
const UNCHOSEN = { page: null, episode: null };

function episodeFilters(run) {
  const choice = (label, name, values, blank = "any") => menu(label, name, [["", blank], ...values.map((own) => [own, own])], UNCHOSEN);
  const envs = [...new Set([...Object.keys(run.graders), ...run.evals.map((line) => line.env)])];
  const splits = source.steps(run, "train").length || !source.steps(run, "eval").length ? [["", "training"]] : [];
  const orders = [["", "newest first"], ["highest", "highest score"], ["lowest", "lowest score"], ["longest", "most tokens"]];
  return controls(
    runMenu({ ...UNCHOSEN, env: null, grader: null }),
    input("text", { type: "search", placeholder: "Search the episodes' text", "aria-label": "Search" }, UNCHOSEN),
    menu("From", "split", [...splits, ["eval", "held-out tasks"]], UNCHOSEN),
    envs.length > 1 && choice("Environment", "env", envs),
    tag("label", {}, "Task", input("task", { size: 12, placeholder: "id" }, UNCHOSEN)),
    range("Step", "stepFrom", "stepTo", UNCHOSEN),
    choice("Grader", "grader", [...new Set(Object.values(run.graders).flat())], "all, as the reward"),
    range("Score", "scoreFrom", "scoreTo", UNCHOSEN),
    choice("Finish reason", "ending", data.endings),
    choice("Flag", "flag", data.flags),
    menu("Order", "order", orders, UNCHOSEN),
    button("clear", "Clear", () => update({ ...Object.fromEntries(FILTERS.map((name) => [name, null])), ...UNCHOSEN })));
}

const keyOf = ({ step, group, place }) => `${step}-${group.line}-${place}`;
const pageNumber = () => Math.max(0, Math.floor(numberIn("page", 0)));
const onPage = (items) => items.slice(pageNumber() * PAGE, (pageNumber() + 1) * PAGE);
const previewCell = (...lines) => tag("td", { class: "preview" }, lines.map((line) => tag("div", {}, line)));

function matchTable(search, chosenKey, detail) {
  const rows = onPage(search.matches).map((match) => {
    const { step, group, episode, score } = match;
    const line = row([count(step), number(score), count(episode.tokens)]);
    const faults = flagChips(episode.flags & ~flagBit("tied group") & ~flagBit("updated in flight"));
    line.append(previewCell(faint(group.asked), [faults, episode.replied]));
    return choosable(line, `match-${keyOf(match)}`, keyOf(match) === chosenKey, (event) => {
      update({ episode: keyOf(match) });
      reveal(detail, event);
    });
  });
  return rows.length > 0 && table(["Step", search.filters.grader ?? "Reward", "Tokens", "Prompt and last reply"], rows);
}

function matchCount(search) {
  const first = pageNumber() * PAGE;
  const shown = onPage(search.matches).length;
  const steps = search.isDone ? "" : ` in the newest ${count(search.stepsRead)} of ${count(search.steps.length)} steps`;
  if (!source.steps(search.run, search.split).length) return "No episodes of this kind are stored";
  if (!shown) return search.total ? `This page is past the ${count(search.total)} episodes${steps}` : `No episode matches${steps}`;
  return `${count(first + 1)} to ${count(first + shown)} of ${counted(search.total, "episode")}${steps}`;
}

function groupPane(run, group, split, step, place) {
  const shade = shading([group]);
  const members = group.episodes.map((episode, at) => {
    const key = keyOf({ step, group, place: at });
    const tone = toneOf(episode.advantage);
    return tag("button", { id: `member-${at}`, "aria-pressed": String(at === place), title: episode.replied, onclick: () => update({ episode: key }) },
      tag("b", {}, number(episode.reward)), episode.advantage !== null && tag("span", { class: tone }, signed(episode.advantage)));
  });
  const shown = state.together ? [...group.episodes.keys()] : [place];
  const follow = split === "eval"
    ? linkTo({ view: "tasks", env: group.env, task: group.task }, "This task at each evaluation")
    : linkTo({ view: "episodes", env: group.env, task: group.task }, "This task at other steps");
  return [
    controls(tag("h3", {}, `Step ${count(step)}, ${group.env}, task ${group.task}`), follow),
    taskOf(group),
    members.length > 1 && tag("div", { class: "members", role: "group", "aria-label": "The group" },
      faint(split === "eval" ? "Samples" : "Group"), members),
    controls(shadeMenu(), tag("span", { class: "legend" }, shade.legend), members.length > 1 && checkbox("Side by side", "together")),
    tag("div", { class: state.together && "side-by-side" },
      shown.map((at) => episodeCard(group, at, shade, split, { "aria-current": shown.length > 1 && at === place }))),
  ];
}

function episodesView() {
  const [filters, list, detail] = [tag("div"), card({ id: "matches" }), card({ id: "group", class: "detail", hidden: true })];
  let search, searchKey, newestStep;
  let readsAll = false;

  const chosenKey = () => state.episode ?? (onPage(search.matches).length ? keyOf(onPage(search.matches)[0]) : null);

  function searchAgain() {
    searchKey = null;
    refresh();
  }

  function readAll() {
    readsAll = true;
    refresh();
  }

  function listing(isReading) {
    const run = chosenRun();
    const hasMore = search.matches.length > (pageNumber() + 1) * PAGE;
    const latest = source.steps(run, search.split).at(-1);
    return [
      latest !== newestStep && controls(tag("span", { class: "warn" }, `The run has gone on to step ${count(latest)}.`),
        button("newer", "Show newer steps", searchAgain)),
      matchTable(search, chosenKey(), detail),
      pager(pageNumber(), hasMore,
        tag("span", { id: "count", class: "faint", role: "status" }, matchCount(search), isReading && ", reading on"),
        !search.isDone && !isReading && button("read-all", "Count all", readAll)),
      search.total > HELD && remark(`The first ${count(HELD)} can be listed. Narrow the filters for the others.`),
      run.isThinned && tag("p", { class: "warn" }, "This file holds only some of the episodes. rl report --serve reads them all."),
    ];
  }

  // A file is read to its end. A server is asked only until the page is full, unless the order needs every step.
  async function readAndList(isCurrent) {
    const own = search;
    const wantsMore = () => !source.isLive || readsAll || own.order || own.total <= (pageNumber() + 1) * PAGE;
    let shownAt = performance.now();
    while (!own.isDone && wantsMore()) {
      await own.advance();
      if (!isCurrent()) return null;
      if (performance.now() - shownAt > PROGRESS_MS) {
        shownAt = performance.now();
        show(list, listing(true));
        if (!own.order) showGroup(); // In another order, the first match keeps changing.
      }
    }
    showGroup();
    return listing(false);
  }

  async function showGroup() {
    const [run, split, key] = [search.run, search.split, chosenKey()];
    detail.hidden = !key;
    await region(detail, [run.name, run.rewinds, split, key, state.shade, state.together], async () => {
      if (!key) return null;
      const [step, line, place] = key.split("-").map(Number);
      const group = await source.group(run, split, step, line);
      return groupPane(run, group, split, step, Object.hasOwn(group.episodes, place) ? place : 0);
    });
    highlight(detail, state.text ?? "");
  }

  function refresh() {
    const run = chosenRun();
    const hasEpisodes = ["train", "eval"].map((split) => source.steps(run, split).length > 0);
    region(filters, [run.name, hasEpisodes, run.graders], () => episodeFilters(run));
    // New steps do not begin a new search, which would move the list under the reader. Undone ones do.
    const key = JSON.stringify([run.name, run.rewinds, hasEpisodes, FILTERS.map((name) => state[name])]);
    if (key !== searchKey) {
      [search, searchKey, readsAll] = [new Search(run), key, false];
      newestStep = source.steps(run, search.split).at(-1);
    }
    if (state.episode) showGroup();
    region(list, [key, newestStep, data.version, readsAll, state.page, state.episode, state.shade, state.together], readAndList);
  }

  return { nodes: [filters, tag("div", { class: "panes" }, list, detail)], refresh };
}
