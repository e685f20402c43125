// Where the data comes from: the blobs in this file, or the server. Both answer the same questions.

const DEADLINE_MS = 300_000; // A step of long episodes takes a while to read.
const CACHED = 32;

class SourceError extends Error {}

// The latest summary of the runs.
let data = JSON.parse(find("#summary").textContent);

const answers = new Map();
function cached(key, load) {
  if (!answers.has(key)) {
    if (answers.size >= CACHED) answers.delete(answers.keys().next().value);
    answers.set(key, load());
    answers.get(key).catch(() => answers.delete(key)); // The caller gets the error, and may try again.
  }
  return answers.get(key);
}

async function blob(index, otherwise) {
  if (index === undefined) return otherwise;
  return cached(index, () => {
    const bytes = Uint8Array.from(atob(find(`#blob-${index}`).textContent), (character) => character.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  });
}

// As `texts_in` in transcript.py.
function* textsIn(value) {
  if (value === null || typeof value !== "object") return;
  for (const [key, inner] of Object.entries(value)) {
    if (key === "text" && typeof inner === "string") yield inner;
    else if (key !== "tokens") yield* textsIn(inner);
  }
}

const fileSource = {
  isLive: false,
  steps: (run, split) => Object.keys(run.blobs.episodes[split]).map(Number),
  windows: (run) => Object.keys(run.blobs.windows).map(Number),
  timeline: (run, window) => blob(run.blobs.windows[window], null),
  evaluations: (run) => blob(run.blobs.evaluations),
  index: (run, split, step) => blob(run.blobs.episodes[split][step]?.index, []),

  async search(run, split, step, text) {
    const wanted = text.toLowerCase();
    const holds = (value) => [...textsIn(value)].some((own) => own.toLowerCase().includes(wanted));
    const groups = await blob(run.blobs.episodes[split][step]?.groups, []);
    return groups.flatMap((group) => {
      const isInTask = holds(group.about);
      return group.told.flatMap((episode, place) => (isInTask || holds(episode) ? [[group.line, place]] : []));
    });
  },

  async group(run, split, step, line) {
    const groups = await blob(run.blobs.episodes[split][step]?.groups, []);
    const group = groups.find((own) => own.line === line);
    if (!group) throw new SourceError("These episodes are not in this file. rl report --serve reads them all.");
    return group;
  },
};

async function ask(route, query) {
  let response;
  try {
    response = await fetch(`${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(DEADLINE_MS) });
  } catch (error) {
    throw new SourceError(`The server does not answer: ${error.message}. Is rl report --serve still running?`);
  }
  if (!response.ok) throw new SourceError(await response.text());
  return response.json();
}

const askOnce = (route, query) => cached(JSON.stringify([data.version, route, query]), () => ask(route, query));
const windowOf = (step) => Math.floor(Math.max(0, step - 1) / data.windowSteps);

const serverSource = {
  isLive: true,
  steps: (run, split) => run.episodeSteps[split],
  windows: (run) => [...new Set(run.curves.step.map(windowOf))],
  timeline: (run, window) => askOnce("timeline", { run: run.name, window }),
  evaluations: (run) => askOnce("evaluations", { run: run.name }),
  index: (run, split, step) => ask("index", { run: run.name, split, step }),
  search: (run, split, step, text) => ask("search", { run: run.name, split, step, text }),
  group: (run, split, step, line) => askOnce("group", { run: run.name, split, step, line }),
};

const source = data ? fileSource : serverSource;

// Of a pipeline, the last stage is the one that people come for.
const defaultRun = () => data.runs.at(data.pipelines.length ? -1 : 0);
const chosenRun = () => data.runs.find((run) => run.name === state.run) ?? defaultRun();

function runMenu(resets = {}) {
  const options = data.runs.map((run) => [run === defaultRun() ? "" : run.name, run.name]);
  return data.runs.length > 1 && menu(data.pipelines.length ? "Stage" : "Run", "run", options, resets);
}
