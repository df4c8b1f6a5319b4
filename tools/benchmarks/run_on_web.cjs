// Runs a model in onnxruntime-web's wasm build: node run_on_web.cjs MODEL FOLDER
// FOLDER/inputs.json describes the raw files beside it, and the outputs are written in the same way.
const fs = require("fs");
const path = require("path");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, uint8: Uint8Array, bool: Uint8Array };

async function main(model, folder) {
  ort.env.wasm.numThreads = 1;
  const data = `${model}.data`;
  const externalData = fs.existsSync(data) ? [{ path: path.basename(data), data: fs.readFileSync(data) }] : [];
  const options = { executionProviders: ["wasm"], externalData, logSeverityLevel: 3 };
  const session = await ort.InferenceSession.create(fs.readFileSync(model), options);
  const inputs = JSON.parse(fs.readFileSync(path.join(folder, "inputs.json"))).map(({ name, type, dims }, index) => {
    const bytes = new Uint8Array(fs.readFileSync(path.join(folder, `in${index}`)));
    return [name, new ort.Tensor(type, new ARRAYS[type](bytes.buffer), dims)];
  });
  const outputs = await session.run(Object.fromEntries(inputs));
  const described = session.outputNames.map((name, index) => {
    fs.writeFileSync(path.join(folder, `out${index}`), outputs[name].data);
    return { name, type: outputs[name].type, dims: outputs[name].dims };
  });
  fs.writeFileSync(path.join(folder, "outputs.json"), JSON.stringify(described));
}

main(...process.argv.slice(2)).catch((error) => {
  console.error(String(error));
  process.exit(1);
});
