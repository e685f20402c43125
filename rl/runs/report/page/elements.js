// Building the page's elements. Text reaches them only as text nodes: nothing here parses a string as HTML.

const COLOURS = ["#2f6fde", "#e8802a", "#1f9e75", "#b052c7", "#d6455d", "#8a8f2a", "#22a3c2", "#8c6a54"];
const colour = (index) => COLOURS[index % COLOURS.length];
const find = (selector) => document.querySelector(selector);

// A child may be a list, or false, null or "" for nothing.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child);
  }
  return node;
}

const tag = (name, attributes = {}, ...children) => fill(document.createElement(name), attributes, children);

// Replaces a node's children. The keyboard's focus passes to the new element with the same id.
function show(node, ...children) {
  const focused = node.contains(document.activeElement) && document.activeElement.id;
  node.replaceChildren();
  fill(node, {}, children);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

const faint = (...children) => tag("span", { class: "faint" }, children);
const remark = (...children) => tag("p", { class: "faint" }, children);
const card = (attributes, ...children) => tag("div", { ...attributes, class: `card ${attributes.class ?? ""}` }, children);
const controls = (...children) => tag("div", { class: "controls" }, children);
const dot = (shade) => tag("span", { class: "dot", style: `background:${shade}` });
const chip = (text, tone = "") => tag("span", { class: `chip ${tone}` }, text);
const folded = (title, ...children) => tag("details", {}, tag("summary", {}, title), children);
const row = (cells) => tag("tr", {}, cells.map((cell) => tag("td", {}, cell)));

// In a narrow window it scrolls sideways, so that no column is squeezed.
function table(head, rows) {
  const headings = tag("tr", {}, head.map((text) => tag("th", { scope: "col" }, text)));
  return tag("div", { class: "table" }, tag("table", {}, tag("thead", {}, headings), tag("tbody", {}, rows)));
}

// Aria-disabled and not disabled, since a disabled button would drop the keyboard's focus.
function button(id, text, action, isEnabled = true) {
  return tag("button", { id, "aria-disabled": String(!isEnabled), onclick: () => isEnabled && action() }, text);
}

function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "none";
  const size = Math.abs(value);
  if (size >= 1e5) return new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }).format(value);
  if (size >= 100) return Math.round(value).toLocaleString("en");
  if (size && size < 1e-3) return Number(value.toPrecision(digits)).toExponential();
  return String(Number(value.toPrecision(digits)));
}

const count = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const toneOf = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "faint");

function duration(seconds) {
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const two = (n) => String(n).padStart(2, "0");
  return minutes >= 60 ? `${Math.floor(minutes / 60)}h${two(minutes % 60)}m` : `${minutes}m${two(whole % 60)}s`;
}

function showTip(x, y, lines) {
  const node = find("#tip");
  node.hidden = false;
  show(node, lines.filter(Boolean).map((line) => tag("div", {}, line)));
  node.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - node.offsetWidth - 20))}px`;
  node.style.top = `${y + node.offsetHeight + 22 < innerHeight ? y + 14 : y - node.offsetHeight - 14}px`;
}

function hideTip() {
  find("#tip").hidden = true;
}
