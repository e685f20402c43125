// A reply's text, shaded token by token.

const POSITIVE = "31, 158, 117";
const NEGATIVE = "214, 69, 93";
const AMOUNT = "232, 128, 42";

// `of` gives one token's value, or undefined where it was not recorded.
const FIGURES = {
  advantage: {
    title: "advantage",
    isSigned: true,
    of: (tokens, at, episode) => tokens.advantages?.[at] ?? episode.advantage ?? undefined,
  },
  entropy: { title: "entropy", of: (tokens, at) => tokens.entropy?.[at] },
  gap: {
    title: "gap, learner less engine",
    isSigned: true,
    least: 0.1, // Rounding alone should not look like a mismatch.
    of: (tokens, at) => tokens.learnerLogprobs && tokens.learnerLogprobs[at] - tokens.logprobs[at],
  },
  surprise: { title: "negative log-probability", of: (tokens, at) => (tokens.logprobs[at] == null ? undefined : -tokens.logprobs[at]) },
};

function shadeMenu() {
  const figures = Object.entries(FIGURES).map(([name, { title }]) => [name, title]);
  return menu("Shade tokens by", "shade", [["", "version of the weights"], ...figures]);
}

const repliesOf = (told) => told.turns.filter((turn) => turn.tokens);
const tokenCount = (tokens) => tokens.lengths.length + tokens.beyond.length;

function figureOf(figure, reply, at, episode) {
  // A call that is not trained has only what the engine reported.
  return reply.isTrained || figure === FIGURES.surprise ? figure.of(reply.tokens, at, episode) ?? undefined : undefined;
}

// Each token's text. Python counts characters where JavaScript would count UTF-16 units.
function piecesOf({ text, tokens }) {
  const characters = Array.from(text);
  let end = 0;
  const spelled = tokens.lengths.map((length) => characters.slice(end, (end += length)).join(""));
  return [...spelled, ...tokens.beyond];
}

// One scale for these groups, so that their episodes can be compared. Gives `legend`, and `shaded(reply, episode)`.
function shading(groups) {
  const replies = groups.flatMap(({ told, episodes }) =>
    told.flatMap((own, place) => repliesOf(own).map((reply) => [reply, episodes[place]])));
  return Object.hasOwn(FIGURES, state.shade) ? byFigure(FIGURES[state.shade], replies) : byVersion(replies);
}

function byVersion(replies) {
  const seen = replies.flatMap(([reply]) => reply.tokens.versions.map(([version]) => version));
  const versions = [...new Set(seen)].sort((a, b) => a - b);

  function shaded(reply) {
    const pieces = piecesOf(reply);
    const spelled = reply.tokens.lengths.length;
    let end = 0;
    const runs = reply.tokens.versions.map(([version, length]) => {
      const start = end;
      end += length;
      const style = `background:${colour(versions.indexOf(version))}33`;
      const beyond = pieces.slice(Math.max(start, spelled), end).map((name) => tag("span", { class: "beyond" }, name));
      return tag("span", { class: "version", title: `version ${version}`, style }, pieces.slice(start, Math.min(end, spelled)).join(""), beyond);
    });
    return runs.length ? runs : reply.text;
  }

  return { shaded, legend: versions.map((version, at) => tag("span", {}, dot(`${colour(at)}88`), `version ${version}`)) };
}

function byFigure(figure, replies) {
  let largest = 0;
  for (const [reply, episode] of replies) {
    for (let at = 0; at < tokenCount(reply.tokens); at++) {
      largest = Math.max(largest, Math.abs(figureOf(figure, reply, at, episode) ?? 0));
    }
  }
  const full = Math.max(largest, figure.least ?? 0) || 1;
  const shadeOf = (value) =>
    `rgba(${figure.isSigned ? (value < 0 ? NEGATIVE : POSITIVE) : AMOUNT}, ${(0.6 * Math.abs(value / full)).toFixed(2)})`;

  function shaded(reply, episode) {
    const pieces = piecesOf(reply);
    const spans = pieces.map((piece, at) => {
      const value = figureOf(figure, reply, at, episode);
      const kind = at >= reply.tokens.lengths.length ? "token beyond" : piece.includes("\n") ? "token newline" : "token";
      return tag("span", { class: kind, "data-at": at, style: value !== undefined && `background:${shadeOf(value)}` }, piece);
    });
    const onmousemove = ({ target, clientX, clientY }) =>
      target.dataset.at ? showTip(clientX, clientY, tokenTip(reply, Number(target.dataset.at), episode)) : hideTip();
    return pieces.length ? tag("span", { onmousemove, onmouseleave: hideTip }, spans) : reply.text;
  }

  const ends = [figure.isSigned ? -full : full / 10, full];
  const scale = ends.map((value) => tag("span", {}, dot(shadeOf(value)), figure.isSigned ? signed(value) : number(value)));
  return { shaded, legend: largest > 0 && scale };
}

function tokenTip(reply, at, episode) {
  let end = 0;
  const version = reply.tokens.versions.find(([, length]) => at < (end += length))?.[0];
  const figures = Object.values(FIGURES).map((figure) => [figure.title, figureOf(figure, reply, at, episode)]);
  return [
    `token ${count(at + 1)}${version === undefined ? "" : `, version ${version}`}`,
    ...figures.map(([title, value]) => value !== undefined && `${title}: ${number(value)}`),
  ];
}

// What the shading of this episode cannot show, and why.
function shadingCaveats(told, episode, split) {
  const replies = repliesOf(told);
  const isRecorded = replies.some((reply) => reply.tokens.entropy);
  const isTrained = split === "train" && episode.advantage !== null;
  const cause = isTrained ? "The learner records them for a step's first trained episodes, up to episodes.token_metrics tokens."
    : "It was not trained.";
  const lacks = ["entropy", "gap"].includes(state.shade) || (state.shade === "advantage" && !isTrained);
  return [
    lacks && !isRecorded && remark(`This episode has no such figures. ${cause}`),
    state.shade === "advantage" && isTrained && !isRecorded && remark("Each token shows the episode's mean advantage."),
    replies.some((reply) => reply.tokens.isEstimate && (state.shade || reply.tokens.versions.length > 1)) &&
      remark("The run's tokenizer was not at hand, so the borders between tokens are estimated."),
  ];
}
