// node interop.mjs TASK EXPORT TEXTS: prints what transformers.js makes of the texts, as JSON.
import { basename, dirname } from "node:path";

// ONNX Runtime reads this as it loads, so it goes before the import.
process.env.ORT_DISABLE_TELEMETRY = "1";
const { env, pipeline } = await import("@huggingface/transformers");

const [task, folder, texts] = process.argv.slice(2);
env.allowRemoteModels = false;
env.localModelPath = dirname(folder);
const run = await pipeline(task === "late-interaction" ? "feature-extraction" : task, basename(folder), { dtype: "fp32" });
const input = JSON.parse(texts);

const greedy = { max_new_tokens: 12, do_sample: false };
const results = {
  "feature-extraction": async () => (await run(input, { pooling: "mean", normalize: true })).tolist(),
  "late-interaction": async () => (await run(input[0])).tolist(),
  "text-classification": async () => (await run(input)).map((top) => top.score),
  "text-generation": async () => (await run(input[0], greedy))[0].generated_text,
  "text2text-generation": async () => (await run(input[0], greedy))[0].generated_text,
};
console.log(JSON.stringify(await results[task]()));
