// For `make test-web`: opens the page in headless Chromium, and prints what it shows as JSON.
// Standard input holds { chromium, url, texts, files, screenshot }.

import { json } from "node:stream/consumers";
import { chromium } from "playwright-core";

const job = await json(process.stdin);
const browser = await chromium.launch({ executablePath: job.chromium });
try {
  const page = await browser.newPage({ viewport: { width: 720, height: 760 } });
  page.setDefaultTimeout(300_000);
  const requests = [];
  page.on("request", (request) => requests.push(request.url()));
  const settled = () => page.waitForSelector("main[aria-busy=false]", { state: "attached" });

  await page.goto(job.url);
  await settled();
  const { status } = await page.evaluate(readPage);
  const texts = [];
  for (const text of job.texts ?? []) {
    await page.fill("#text", text.slice(0, -2));
    await page.locator("#text").pressSequentially(text.slice(-2));
    await settled();
    texts.push(await page.evaluate(readPage));
  }
  const files = [];
  for (const file of job.files ?? []) files.push(await page.evaluate(runFile, file));
  if (job.screenshot) await page.screenshot({ path: job.screenshot, fullPage: true });
  console.log(JSON.stringify({ status, texts, files, requests }));
} finally {
  await browser.close();
}

function readPage() {
  const table = (id) =>
    Object.fromEntries(
      Array.from(document.querySelectorAll(`#${id} tr`), (row) => [
        row.cells[0].textContent,
        row.querySelector("data").value.split(",").map(Number),
      ]),
    );
  const note = document.getElementById("note");
  return {
    status: document.getElementById("status").textContent,
    note: note.hidden ? "" : note.textContent,
    probabilities: table("probabilities"),
    fields: table("fields"),
  };
}

// Any packed file on given tensors, to show that the browser's build has all its operators.
async function runFile({ url, feed }) {
  const ort = await import("onnxruntime-web/wasm");
  const session = await ort.InferenceSession.create(url);
  const tensors = feed.map(({ name, dtype, data, shape }) => [
    name,
    new ort.Tensor(dtype, data, shape),
  ]);
  const outputs = await session.run(Object.fromEntries(tensors));
  await session.release();
  return Object.fromEntries(
    Object.entries(outputs).map(([name, tensor]) => [name, Array.from(tensor.data, Number)]),
  );
}
