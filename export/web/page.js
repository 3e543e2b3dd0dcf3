// Labels and texts reach the page only as text nodes, never as markup.

import { CUT, loadScorer } from "./scorer.js";

const byId = (id) => document.getElementById(id);
const input = byId("text");
const main = document.querySelector("main");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function row(name, value, shown, ...before) {
  const cell = element("td", {}, ...before, element("data", { value }, shown));
  return element("tr", {}, element("th", { scope: "row" }, name), cell);
}

function rounded(value) {
  return value && Math.abs(value) < 1e-3 ? value.toExponential(2) : value.toFixed(4);
}

// By `defer_reason`.
const DOUBTS = { 1: "unfamiliar", 2: "it may miss a label", [CUT]: "cut", 5: "too wide" };

function show({ fields, cut }, labels) {
  const { prediction, probabilities = [], set, defer, defer_reason: reason, ...numbers } = fields;
  const answer = probabilities.length ? labels[prediction[0]] : prediction.map(rounded).join(", ");
  const doubt = DOUBTS[reason?.[0]] ?? "too unsure";
  byId("status").textContent = defer?.[0] ? `${answer}, but ${doubt}: defer` : answer;
  byId("note").textContent = `The text is too long, so its last ${cut} tokens were left out.`;
  byId("note").hidden = !cut;
  byId("probabilities").replaceChildren(
    ...probabilities.map((value, at) =>
      row(labels[at], value, rounded(value), element("meter", { value })),
    ),
  );
  const rows = Object.entries(numbers).map(([name, values]) =>
    row(name, values, values.map(rounded).join(", ")),
  );
  if (defer) rows.unshift(row("defer", defer[0], defer[0] ? "yes" : "no"));
  if (set) rows.unshift(row("set", set, labels.filter((_, at) => set[at]).join(", ") || "empty"));
  byId("fields").replaceChildren(...rows);
}

function showOnly(message) {
  byId("status").textContent = message;
  byId("note").hidden = true;
  for (const table of main.querySelectorAll("table")) table.replaceChildren();
}

// One run at a time. Keys typed during a run are caught up with by the next.
async function whileBusy(work) {
  main.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    showOnly(error.message ?? String(error));
  }
  main.ariaBusy = "false";
}

await whileBusy(async () => {
  const { settings, score } = await loadScorer(new URL("model.settings.json", location.href));
  const { method, k, calibrated } = settings.scoring;
  const facts = [method, k && `K = ${k}`, settings.precision, calibrated ? "calibrated" : "raw"];
  byId("about").textContent = facts.filter(Boolean).join(" · ");

  async function scoreLatest() {
    for (let scored; scored !== input.value; ) {
      scored = input.value;
      if (scored) show(await score(scored), settings.labels);
      else showOnly("");
    }
  }
  input.addEventListener("input", () => main.ariaBusy === "true" || whileBusy(scoreLatest));
  showOnly("");
  input.disabled = false;
  input.focus();
});
