// The episode browser. Filters run on the index, and only the page in view is unpacked.

const PAGE = 10;
const TONES = { dropped: "bad", "grader error": "bad", "environment error": "bad", "cut off": "warn" };
const browser = { matches: [], page: 0, chosen: null, turn: 0 };
const chips = (flags) => data.flags.filter((_, bit) => flags & (1 << bit)).map((name) => chip(name, TONES[name]));

function setUpBrowser() {
  const field = (text, ...controls) => tag("label", {}, `${text} `, controls);
  const bound = (id, placeholder) => tag("input", { id, type: "number", step: "any", placeholder, oninput: filterEpisodes });
  const choice = (id, options) => menu(id, options, filterEpisodes);
  const envs = new Set(data.runs.flatMap((run) => run.episodes.chunks.flatMap((chunk) => chunk.groups.map(([env]) => env))));
  const runs = field("Run", choice("run", data.runs.map((run, index) => [index, run.name])));
  runs.hidden = data.runs.length < 2;
  show(find("#filters"),
    runs,
    field("From", choice("split", [["", "training"], ["1", "held-out tasks"]])),
    field("Environment", choice("env", [["", "any"], ...[...envs].map((env) => [env, env])])),
    field("Step", bound("step-from", "from"), " ", bound("step-to", "to")),
    field("Reward", bound("reward-from", "from"), " ", bound("reward-to", "to")),
    field("Flag", choice("flag", [[0, "any"], ...data.flags.map((name, bit) => [1 << bit, name])])),
    field("Order", choice("order", [["0", "newest first"], ["-1", "highest reward"], ["1", "lowest reward"]])));
  if (!data.runs[0].episodes.chunks.some((chunk) => !chunk.heldOut)) find("#split").value = "1";
}

function filterEpisodes() {
  const value = (id) => find(`#${id}`).value;
  const within = (name) => {
    const [from, to] = [value(`${name}-from`), value(`${name}-to`)];
    return (x) => (from === "" || (x !== null && x >= Number(from))) && (to === "" || (x !== null && x <= Number(to)));
  };
  const [stepFits, rewardFits, env, flag, order] = [within("step"), within("reward"), value("env"), Number(value("flag")), Number(value("order"))];
  const matches = [];
  for (const chunk of data.runs[value("run")].episodes.chunks.toReversed()) {
    if (chunk.heldOut !== Boolean(value("split")) || !stepFits(chunk.step)) continue;
    chunk.groups.forEach(([name, episodes], group) => {
      if (env && name !== env) return;
      episodes.forEach(([reward, flags, tokens], index) => {
        if (rewardFits(reward) && (!flag || flags & flag)) matches.push({ chunk, group, index, env: name, reward, flags, tokens });
      });
    });
  }
  if (order) matches.sort((a, b) => (a.reward === null) - (b.reward === null) || order * (a.reward - b.reward));
  Object.assign(browser, { matches, page: 0, chosen: matches[0] });
  return showMatches();
}

async function showMatches() {
  const { matches, page, chosen } = browser, turn = ++browser.turn, inView = matches.slice(page * PAGE, (page + 1) * PAGE);
  const groupOf = async (match) => (await blob(match.chunk.blob))[match.group];
  const groups = await Promise.all(inView.map(groupOf)), open = chosen && (await groupOf(chosen));
  if (turn !== browser.turn) return; // The filters have changed meanwhile.
  const change = (changes) => () => showMatches(Object.assign(browser, changes));
  const preview = (text) => tag("td", { class: "preview" }, (text ?? "").slice(0, 300));
  const rows = inView.map((match, at) => {
    const reply = groups[at].episodes[match.index].turns.findLast((line) => line.parts), onclick = change({ chosen: match });
    const line = row([match.chunk.step, match.env, number(match.reward), match.tokens, chips(match.flags)]);
    return fill(line, { class: match === chosen && "chosen", tabindex: 0, onclick, onkeydown: (event) => event.key === "Enter" && onclick() },
      [preview(groups[at].prompt.at(-1)?.text), preview(reply?.parts.map(([, text]) => text).join(""))]);
  });
  const { chunks, total } = data.runs[find("#run").value].episodes;
  const held = chunks.reduce((sum, chunk) => sum + chunk.groups.reduce((own, [, episodes]) => own + episodes.length, 0), 0);
  const range = `${count(page * PAGE + 1)} to ${count(page * PAGE + inView.length)} of ${count(matches.length)} episodes`;
  show(find("#matches"),
    rows.length > 0 && table(["Step", "Environment", "Reward", "Tokens", "Flags", "Prompt", "Last reply"], rows),
    tag("div", { class: "controls" },
      tag("button", { disabled: !page, onclick: change({ page: page - 1 }) }, "Previous"),
      tag("button", { disabled: (page + 1) * PAGE >= matches.length, onclick: change({ page: page + 1 }) }, "Next"),
      tag("span", { id: "count", class: "faint" }, rows.length ? range : "No episode matches"),
      held < total && tag("span", { class: "warn" }, `This page holds ${count(held)} of the run's ${count(total)}. --max-mb makes room for more.`)));
  find("#group").hidden = !open;
  if (open) showGroup(open, chosen);
}

function showGroup(group, chosen) {
  const parts = group.episodes.flatMap((episode) => episode.turns.flatMap((turn) => turn.parts ?? []));
  const versions = [...new Set(parts.map(([version]) => version))].filter((version) => version !== null).sort((a, b) => a - b);
  const piece = ([version, text]) => version === null ? text :
    tag("span", { class: "version", title: `version ${version}`, style: `background:${colour(versions.indexOf(version))}33` }, text);
  const turn = ({ role, text, parts: own }) => [tag("div", { class: "role" }, role), tag("pre", {}, own ? own.map(piece) : text)];
  const detail = (title, text) => text && tag("details", {}, tag("summary", { class: "faint" }, title), tag("pre", {}, text));
  const score = ([name, value, error, own]) => tag("div", {},
    `${name} ${number(value)}`,
    tag("span", { class: "faint" }, Object.entries(own).map(([part, amount]) => `, ${part} ${number(amount)}`)),
    error && tag("span", { class: "bad" }, ` ${error}`));
  show(find("#group"),
    tag("div", { class: "controls" },
      tag("h3", {}, `Step ${chosen.chunk.step}, ${group.env}, task ${group.task}`),
      legend(versions.map((version, at) => [`sampled by version ${version}`, `${colour(at)}88`]))),
    tag("div", { class: "prompt" }, group.prompt.map(turn)),
    detail("The task's data", group.data),
    tag("div", { class: "side-by-side" }, group.episodes.map((episode, at) =>
      tag("div", { class: `card episode ${at === chosen.index ? "chosen" : ""}` },
        tag("b", {}, `Reward ${number(episode.reward)} `),
        episode.advantage !== null && tag("span", { class: episode.advantage > 0 ? "good" : episode.advantage < 0 ? "bad" : "faint" }, `advantage ${number(episode.advantage)} `),
        tag("div", { class: "scores" }, episode.scores.map(score), chips(episode.flags), episode.note && tag("div", { class: "bad" }, episode.note)),
        episode.turns.map(turn),
        detail("What the environment returned", episode.info)))));
}
