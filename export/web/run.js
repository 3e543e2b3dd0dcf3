// For `make test`: runs packed files in onnxruntime-web under Node, and prints their outputs.
// Standard input holds a list of { url, feed }, where each url is a path.

import { readFile } from "node:fs/promises";
import { json } from "node:stream/consumers";
import * as ort from "onnxruntime-web/wasm";

// A browser would fetch this, the build that the example page runs on.
const wasm = "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm";
ort.env.wasm.wasmBinary = await readFile(new URL(wasm, import.meta.url));
ort.env.wasm.numThreads = 1;

const results = [];
for (const { url, feed } of await json(process.stdin)) {
  const session = await ort.InferenceSession.create(await readFile(url));
  const tensors = feed.map(({ name, dtype, data, shape }) => [
    name,
    new ort.Tensor(dtype, data, shape),
  ]);
  const outputs = Object.entries(await session.run(Object.fromEntries(tensors)));
  results.push(Object.fromEntries(outputs.map(([name, { data }]) => [name, Array.from(data, Number)])));
  await session.release();
}
console.log(JSON.stringify(results));
