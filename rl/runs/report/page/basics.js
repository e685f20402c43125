"use strict";
// Text reaches the page only as text nodes. Nothing here parses a string as HTML.

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f6fde", "#e8802a", "#1f9e75", "#b052c7", "#d6455d", "#8a8f2a", "#22a3c2", "#8c6a54"];
const colour = (index) => COLOURS[index % COLOURS.length];
const find = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(3).filter((child) => child || child === 0));
  return node;
}
const tag = (name, attributes = {}, ...children) => fill(document.createElement(name), attributes, children);
const shape = (name, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const show = (node, ...children) => {
  node.replaceChildren();
  fill(node, {}, children);
};

const dot = (shade) => tag("span", { class: "dot", style: `background:${shade}` });
const chip = (text, tone = "") => tag("span", { class: `chip ${tone}` }, text);
const legend = (items) => tag("div", { class: "legend" }, items.map(([name, shade]) => tag("span", {}, dot(shade), name)));
const table = (head, rows) =>
  tag("table", {}, tag("thead", {}, tag("tr", {}, head.map((text) => tag("th", {}, text)))), tag("tbody", {}, rows));
const row = (cells) => tag("tr", {}, cells.map((cell) => tag("td", {}, cell)));
const menu = (id, options, onchange) =>
  tag("select", { id, onchange }, options.map(([value, text]) => tag("option", { value }, text)));

function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "none";
  const size = Math.abs(value);
  if (size >= 1e4) return new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }).format(value);
  if (size && size < 1e-3) return Number(value.toPrecision(digits)).toExponential();
  return String(size >= 100 ? Math.round(value) : Number(value.toPrecision(digits)));
}
const count = (value) => value.toLocaleString("en");

function duration(seconds) {
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60), two = (n) => String(n).padStart(2, "0");
  return minutes >= 60 ? `${Math.floor(minutes / 60)}h${two(minutes % 60)}m` : `${minutes}m${two(whole % 60)}s`;
}

const unpacked = new Map();
function blob(index) {
  if (!unpacked.has(index)) {
    if (unpacked.size >= 32) unpacked.delete(unpacked.keys().next().value);
    const bytes = Uint8Array.from(atob(find(`#blob-${index}`).textContent), (character) => character.charCodeAt(0));
    unpacked.set(index, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json());
  }
  return unpacked.get(index);
}

function tip(event, ...lines) {
  const node = find("#tip");
  node.hidden = !lines.length;
  show(node, lines.map((line) => tag("div", {}, line)));
  node.style.left = `${Math.min(event.clientX + 14, innerWidth - node.offsetWidth - 20)}px`;
  node.style.top = `${Math.min(event.clientY + 14, innerHeight - node.offsetHeight - 8)}px`;
}
