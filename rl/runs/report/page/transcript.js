// One group of episodes: its task, and each episode's turns, tool calls and sub-agents.

const FLAG_TONES = { dropped: "bad", "grader error": "bad", "environment error": "bad", "cut off": "warn" };

const flagBit = (name) => 1 << data.flags.indexOf(name);
const flagChips = (flags) => data.flags.filter((name) => flags & flagBit(name)).map((name) => chip(name, FLAG_TONES[name]));
const detailText = ({ text, isCut }) => tag("pre", {}, text, isCut && faint("\n(The rest is in the run's folder.)"));
const foldedDetail = (title, detail) => detail.text && folded(title, detailText(detail));

function toolCall({ name, text, error }) {
  const body = error ? tag("span", { class: "bad" }, `could not be read: ${error}`) : text;
  return tag("pre", { class: "call" }, faint("calls "), tag("b", {}, name), " ", body);
}

function messageTurn({ role, name, text, calls, note, turns }) {
  if (note) {
    const given = turns?.length > 0 && folded(counted(turns.length, "earlier message"), turns.map(messageTurn));
    return tag("div", { class: "turn note" }, note, given);
  }
  return tag("div", { class: role === "tool" ? "turn result" : "turn" },
    tag("div", { class: "role" }, role === "tool" ? "tool result" : role, name && ` \u00b7 ${name}`),
    text && tag("pre", {}, text),
    calls.map(toolCall));
}

function subagent({ text, ended, turns }) {
  const replies = turns.filter((turn) => turn.role === "assistant").length;
  const title = [tag("b", {}, "Sub-agent: "), text.slice(0, 200), faint(` \u00b7 ${counted(replies, "turn")}, ended by ${ended}`)];
  return fill(folded(title, turns.map(messageTurn)), { class: "subagent" }, []);
}

function transcript(told, episode, shade) {
  const replies = repliesOf(told);

  function replyTurn(turn) {
    const facts = [
      replies.length > 1 ? `reply ${replies.indexOf(turn) + 1} of ${replies.length}` : "reply",
      counted(tokenCount(turn.tokens), "token"),
      turn.finish === "length" && "cut off",
      !turn.isTrained && "not trained",
    ];
    return tag("div", { class: "turn reply" },
      tag("div", { class: "role" }, facts.filter(Boolean).join(" \u00b7 ")),
      tag("pre", { class: "sampled" }, shade.shaded(turn, episode)),
      turn.calls.map(toolCall),
      turn.agents.map(subagent));
  }

  // A context after which an earlier one goes on is a detour, such as a harness's own sub-agent.
  const last = told.turns.at(-1)?.context;
  return told.turns.map((turn) => {
    const node = turn.tokens ? replyTurn(turn) : messageTurn(turn);
    return turn.context > last ? tag("div", { class: "detour" }, node) : node;
  });
}

function gradersScore({ name, value, parts, text }) {
  const ownParts = Object.entries(parts).map(([part, amount]) => `, ${part} ${number(amount)}`);
  return tag("div", {}, `${name} ${number(value)}`, faint(ownParts), text && tag("span", { class: "bad" }, ` ${text}`));
}

// The reference stands beside the turns, and stays in view while they scroll.
function episodeCard(group, place, shade, split, attributes = {}) {
  const [episode, told] = [group.episodes[place], group.told[place]];
  const references = group.about.references.map((reference) =>
    tag("div", { class: "reference" }, tag("div", { class: "role" }, `reference \u00b7 ${reference.column}`), detailText(reference)));
  return card({ class: "episode", ...attributes },
    tag("div", { class: "verdict" },
      tag("b", {}, `Reward ${number(episode.reward)}`),
      episode.advantage !== null && tag("span", { class: toneOf(episode.advantage) }, `advantage ${signed(episode.advantage)}`),
      faint(`ended by ${episode.ending}`),
      tag("span", {}, flagChips(episode.flags))),
    told.problem.text && tag("pre", { class: "bad" }, told.problem.text),
    shadingCaveats(told, episode, split),
    tag("div", { class: "beside" },
      tag("div", { class: "turns" }, transcript(told, episode, shade), foldedDetail("What the environment returned", told.info)),
      tag("aside", {}, references, tag("div", { class: "role" }, "graders"), tag("div", { class: "scores" }, told.scores.map(gradersScore)))));
}

function taskOf({ about }) {
  return [
    tag("div", { class: "prompt", tabindex: 0, "aria-label": "Prompt" }, about.prompt.map(messageTurn)),
    about.tools.length > 0 && remark(`Tools: ${about.tools.join(", ")}`),
    foldedDetail("The task's data", about.data),
  ];
}

// Marks what was searched for, without touching the elements. A match may run over several tokens.
function highlight(node, text) {
  const ranges = [];
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
  for (const block of text ? node.querySelectorAll("pre") : []) {
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    let [piece, before] = [walker.nextNode(), 0];
    const locate = (offset) => {
      while (before + piece.length < offset) [before, piece] = [before + piece.length, walker.nextNode()];
      return [piece, offset - before];
    };
    for (const match of block.textContent.matchAll(pattern)) {
      const range = new Range();
      range.setStart(...locate(match.index));
      range.setEnd(...locate(match.index + match[0].length));
      ranges.push(range);
      for (let fold = block.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
    }
  }
  CSS.highlights.set("found", new Highlight(...ranges.slice(0, 2000)));
}
