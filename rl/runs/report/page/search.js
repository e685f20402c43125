// Finding the episodes that the filters ask for. It reads one step after another, newest first, and only as far as it must.

const FILTERS = ["split", "text", "task", "env", "stepFrom", "stepTo", "grader", "scoreFrom", "scoreTo", "ending", "flag", "order"];
const HELD = 10_000; // Matches beyond these are only counted.
const STEPS_AT_ONCE = 4;
const ORDERS = {
  highest: (a, b) => (a.score === null) - (b.score === null) || b.score - a.score,
  lowest: (a, b) => (a.score === null) - (b.score === null) || a.score - b.score,
  longest: (a, b) => b.episode.tokens - a.episode.tokens,
};

function within(from, to) {
  const [low, high] = [numberIn(from), numberIn(to)];
  return (value) => (low === null || (value !== null && value >= low)) && (high === null || (value !== null && value <= high));
}

// A stage that trains on rows has only held-out episodes.
function chosenSplit(run) {
  const hasOnlyHeldOut = !source.steps(run, "train").length && source.steps(run, "eval").length > 0;
  return state.split === "eval" || hasOnlyHeldOut ? "eval" : "train";
}

class Search {
  constructor(run) {
    this.run = run;
    this.filters = Object.fromEntries(FILTERS.map((name) => [name, state[name]]));
    // What the menus do not offer comes from a mistyped address, and they show "any" for it.
    if (!data.flags.includes(state.flag)) this.filters.flag = undefined;
    if (!data.endings.includes(state.ending)) this.filters.ending = undefined;
    this.split = chosenSplit(run);
    this.steps = source.steps(run, this.split).filter(within("stepFrom", "stepTo")).toReversed();
    this.order = Object.hasOwn(ORDERS, state.order) ? ORDERS[state.order] : null;
    this.scoreFits = within("scoreFrom", "scoreTo");
    this.matches = [];
    this.total = 0;
    this.stepsRead = 0;
  }

  get isDone() {
    return this.stepsRead === this.steps.length;
  }

  // Reads the next few steps. Callers that come meanwhile wait for the same ones.
  advance() {
    this.reading ??= this.readSteps().finally(() => (this.reading = null));
    return this.reading;
  }

  async readSteps() {
    const steps = this.steps.slice(this.stepsRead, this.stepsRead + (this.stepsRead ? STEPS_AT_ONCE : 1));
    const found = (await Promise.all(steps.map((step) => this.matchesIn(step)))).flat();
    this.stepsRead += steps.length;
    this.total += found.length;
    this.matches = this.matches.concat(found);
    if (this.order) this.matches.sort(this.order);
    this.matches.length = Math.min(this.matches.length, HELD);
  }

  async matchesIn(step) {
    const { text, task, env, grader } = this.filters;
    const sought = text || (source.isLive && task); // A server rules out a step faster than it lists one.
    const hits = sought && new Set((await source.search(this.run, this.split, step, sought)).map(String));
    if (hits && !hits.size) return [];
    const index = await source.index(this.run, this.split, step);
    const groups = index.filter((group) => (!env || group.env === env) && (!task || group.task === task));
    const all = groups.flatMap((group) => group.episodes.map((episode, place) => {
      const score = grader ? episode.scores[grader] : episode.reward;
      return { step, group, place, episode, score };
    }));
    return all.filter((match) => (!hits || hits.has(`${match.group.line},${match.place}`)) && this.fits(match));
  }

  // With a grader chosen, the score and the flag "grader error" are that grader's.
  fits({ episode, score }) {
    const { grader, ending, flag } = this.filters;
    if (score === undefined || !this.scoreFits(score) || (ending && episode.ending !== ending)) return false;
    if (grader && flag === "grader error") return episode.failedGraders.includes(grader);
    return !flag || Boolean(episode.flags & flagBit(flag));
  }
}
