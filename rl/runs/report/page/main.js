// Choosing the view, and following a run that is served.
// A view gives its `nodes` once. Its `refresh` then brings them in line with the state and the data.

const POLL_MS = 3000;
const VIEWS = {
  overview: ["Overview", overviewView],
  curves: ["Curves", curvesView],
  episodes: ["Episodes", episodesView],
  tasks: ["Held-out tasks", tasksView],
  time: ["Time", timeView],
  recipe: ["Recipe", recipeView],
};

let shownView = {};
const leftAt = {}; // Each view's last state, to which its tab returns.

function tabState(view) {
  const own = leftAt[view]?.run === state.run ? Object.entries(leftAt[view] ?? {}) : [];
  return { ...Object.fromEntries(own.filter(([name]) => !KEPT.includes(name))), view };
}

function render() {
  if (!data) return;
  const name = Object.hasOwn(VIEWS, state.view) && data.runs.length ? state.view : "overview";
  const names = data.runs.map((run) => run.name);
  document.title = `${(data.pipelines.length ? data.pipelines.map((own) => own.name) : names).join(", ")} \u00b7 Inflight`;
  leftAt[name] = state;
  show(find("nav"), Object.entries(VIEWS).map(([view, [title]]) =>
    fill(linkTo(tabState(view), title), { id: `view-${view}`, "aria-current": view === name && "page" }, [])));
  hideTip();
  const key = JSON.stringify([name, names]);
  if (shownView.key !== key) {
    shownView = { key, ...VIEWS[name][1]() };
    const hadFocus = find("main").contains(document.activeElement);
    show(find("main"), shownView.nodes);
    if (hadFocus) find(`#view-${name}`).focus(); // The link that led here is gone.
    scrollTo(0, 0);
  }
  shownView.refresh();
  syncControls();
  removeOldPlots();
  document.body.dataset.ready = "yes";
}

async function follow() {
  const wasDown = Boolean(find("#freshness [role=alert]"));
  try {
    const latest = (!data || !document.hidden) && (await ask("summary", { unless: data?.version ?? "" }));
    if (latest) data = latest;
    if (latest || wasDown) render(); // A part that failed tries again.
    show(find("#freshness"), `Following the run. Last change seen ${data.written}`);
  } catch (error) {
    if (!(error instanceof SourceError)) reportError(error);
    show(find("#freshness"), tag("span", { class: "bad", role: "alert" }, error.message));
  }
  setTimeout(follow, POLL_MS);
}

addEventListener("hashchange", () => {
  readState();
  render();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const holder of plots) holder.plot.redraw();
});
readState();
if (source.isLive) {
  follow();
} else {
  show(find("#freshness"), `As of ${data.written}`);
  render();
}
