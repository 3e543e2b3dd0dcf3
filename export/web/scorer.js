// Scoring a text with the files that `edgeuq pack` writes. docs/pack.md describes them.

import { Tokenizer } from "@huggingface/tokenizers";
import * as ort from "onnxruntime-web/wasm";

export const CUT = 4; // a `defer_reason`, after those that the graph gives

export async function loadScorer(settingsUrl) {
  const settings = await (await fetchFile(settingsUrl)).json();
  if (settings.format !== "edgeuq-pack" || ![1, 2].includes(settings.format_version)) {
    throw new Error("These settings are not in format 1 or 2 of edgeuq pack. Pack the model again.");
  }
  if (settings.preprocess.kind !== "text") {
    throw new Error("This model does not take text. Pack one that does.");
  }
  const [model, tokenizerFile] = await Promise.all(
    [settings.model, settings.preprocess.tokenizer].map((name) =>
      fetchChecked(name, settingsUrl, settings.sha256[name]),
    ),
  );
  const stored = JSON.parse(new TextDecoder().decode(tokenizerFile));
  const tokenizer = new Tokenizer(stored, { unk_token: stored.model.unk_token });
  const session = await ort.InferenceSession.create(model);

  // Gives each field as an array, and how many tokens were cut from the text.
  async function score(text) {
    const { ids, segments, cut } = encode(tokenizer, text, settings.preprocess);
    const outputs = await session.run(makeFeed(ids, segments, settings));
    const fields = settings.outputs.map(({ name }) => [name, Array.from(outputs[name].data, Number)]);
    const named = Object.fromEntries(fields);
    // The graph cannot see a cut, and its limits were not tested on such rows.
    if (cut && settings.defer_cut_rows) Object.assign(named, { defer: [1], defer_reason: [CUT] });
    return { fields: named, cut };
  }
  return { settings, score };
}

async function fetchFile(url) {
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) {
    throw new Error(`Cannot fetch ${url}. Write it with: edgeuq pack -o export/web/model.onnx`);
  }
  return response;
}

async function fetchChecked(name, settingsUrl, sha256) {
  const response = await fetchFile(new URL(encodeURIComponent(name), settingsUrl));
  const bytes = new Uint8Array(await response.arrayBuffer());
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  if (Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") !== sha256) {
    throw new Error(`${name} does not match its settings. Copy all the files of one pack.`);
  }
  return bytes;
}

// The library does not truncate, so the words are cut before the special tokens go around them.
function encode(tokenizer, typed, preprocess) {
  const { max_tokens: maxTokens, truncation_side: side, prompt = "", strip } = preprocess;
  const text = strip ? (prompt + typed).trim() : prompt + typed;
  const frame = (tokens) => tokenizer.post_processor?.(tokens, null, true) ?? { tokens };
  const words = tokenizer.tokenize(text, { add_special_tokens: false });
  const room = Math.min(maxTokens - frame([]).tokens.length, words.length);
  const kept = side === "left" ? words.slice(words.length - room) : words.slice(0, room);
  const { tokens, token_type_ids: segments = [] } = frame(kept);
  const ids = tokens.map((token) => tokenizer.token_to_id(token) ?? tokenizer.model.unk_token_id);
  return { ids, segments, cut: words.length - kept.length };
}

function makeFeed(ids, segments, { inputs, preprocess }) {
  const length = Math.max(ids.length, 1);
  const width = Math.max(length, preprocess.min_tokens);
  const row = (valueAt) => Array.from({ length: width }, (_, position) => valueAt(position));
  const byRole = {
    ids: row((position) => ids[position] ?? preprocess.pad_id),
    segment_ids: row((position) => segments[position] ?? 0),
    attention_mask: row((position) => Number(position < length)),
    position_ids: row((position) => position),
    lengths: [length],
  };
  const tensors = inputs.map(({ name, role, dtype }) => {
    const shape = role === "lengths" ? [1] : [1, width];
    return [name, new ort.Tensor(dtype, byRole[role], shape)];
  });
  return Object.fromEntries(tensors);
}
