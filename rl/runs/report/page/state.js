// What the reader has chosen. All of it is in the address, so that a link or a reload keeps the view.

const PAGE = 20; // Rows of a list.
const TYPING_MS = 250;
// These hold when the reader goes to another view.
const KEPT = ["run", "x", "from", "to", "smooth", "shade"];

let state = {};

function readState() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function addressOf(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(given)}`;
}

// A value of null removes its key. The back button passes over the change, unless it `isStep`.
function update(changes, isStep = false) {
  history[isStep ? "pushState" : "replaceState"](null, "", addressOf({ ...state, ...changes }));
  readState();
  render();
}

function addressOfView(values) {
  return addressOf({ ...Object.fromEntries(KEPT.map((name) => [name, state[name]])), ...values });
}

const linkTo = (values, ...children) => tag("a", { href: addressOfView(values) }, children);

function numberIn(name, otherwise = null) {
  const value = Number(state[name] || NaN);
  return Number.isFinite(value) ? value : otherwise;
}

// Controls for one key of the state. `resets` are the changes that come with any change of it.
function menu(label, name, options, resets = {}) {
  const onchange = (event) => update({ ...resets, [name]: event.target.value });
  const choices = options.map(([value, text]) => tag("option", { value }, text));
  return tag("label", {}, label, tag("select", { id: name, "data-state": true, onchange }, choices));
}

function input(name, attributes, resets = {}) {
  let timer;
  function oninput({ target }) {
    clearTimeout(timer);
    timer = setTimeout(() => {
      target.shown = target.value; // Writing "0" back over "0." would turn the 0.5 that is being typed into 50.
      if (target.isConnected) update({ ...resets, [name]: target.value });
    }, TYPING_MS);
  }
  return tag("input", { id: name, "data-state": true, oninput, ...attributes });
}

function range(label, from, to, resets = {}) {
  const end = (name, placeholder) =>
    input(name, { type: "number", step: "any", placeholder, "aria-label": `${label} ${placeholder}` }, resets);
  return tag("span", { class: "range" }, label, end(from, "from"), end(to, "to"));
}

function checkbox(label, name) {
  const onchange = (event) => update({ [name]: event.target.checked ? 1 : null });
  return tag("label", {}, tag("input", { id: name, type: "checkbox", "data-state": true, onchange }), label);
}

function syncControls() {
  for (const control of document.querySelectorAll("[data-state]")) {
    const value = state[control.id] ?? "";
    if (control.type === "checkbox") {
      control.checked = Boolean(value);
    } else if (control.tagName === "SELECT") {
      const offered = [...control.options].map((option) => option.value);
      control.value = [value, "", offered[0]].find((candidate) => offered.includes(candidate));
    } else if (control.shown !== value) {
      control.value = control.shown = value; // Only then, so that what is being typed is not overwritten.
    }
  }
}

// Draws a part of the page again only if what it `dependsOn` has changed. `draw` may wait, and gives the children.
async function region(node, dependsOn, draw) {
  const key = JSON.stringify(dependsOn);
  if (node.key === key) return;
  node.key = key;
  const turn = (node.turn = Symbol());
  const isCurrent = () => node.turn === turn && node.isConnected;
  node.setAttribute("aria-busy", "true");
  let children;
  try {
    children = draw(isCurrent);
    if (children instanceof Promise) children = await children;
  } catch (error) {
    if (!(error instanceof SourceError)) reportError(error);
    children = tag("pre", { class: "bad", role: "alert" }, error.message);
    node.key = null;
  }
  if (!isCurrent()) return;
  show(node, children);
  node.removeAttribute("aria-busy");
  syncControls();
}

// A row that a click or the keyboard chooses. The arrow keys go on to its neighbours.
function choosable(line, id, isChosen, choose) {
  function onkeydown(event) {
    const neighbour = { ArrowDown: line.nextElementSibling, ArrowUp: line.previousElementSibling }[event.key];
    const target = event.key === "Enter" || event.key === " " ? line : neighbour;
    if (!target) return;
    event.preventDefault();
    target.focus();
    target.click();
  }
  return fill(line, { id, class: "choosable", "aria-current": isChosen, tabindex: 0, onclick: choose, onkeydown }, []);
}

function pager(page, hasMore, ...texts) {
  return controls(
    button("previous", "Previous", () => update({ page: page - 1 || null }), page > 0),
    button("next", "Next", () => update({ page: page + 1 }), hasMore),
    texts);
}

// In a narrow window the detail is below its list. A reader at the keyboard is still moving through that list.
function reveal(node, event) {
  if (event.isTrusted && node.getBoundingClientRect().left < 50) node.scrollIntoView();
}
