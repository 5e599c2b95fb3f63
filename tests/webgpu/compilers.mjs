// Serves naga and Dawn to the tests: a JSON request on each line, and a JSON answer on each line.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const { resolve } = createRequire(`${process.env.COOPMAT_NODE_MODULES}/`);
const load = (name) => import(pathToFileURL(resolve(name)));
const encode = (data) => Buffer.from(data).toString("base64");

// `gpu` is kept, since Dawn shuts down once it is collected.
let gpu, device;
const pipelines = new Map();

const commands = {
  async translate({ source, to, options }) {
    const output = (await load("naga-wasm")).translate({ from: "wgsl", to, source, options });
    return typeof output === "string" ? output : encode(output.buffer);
  },

  async open() {
    const { create, globals } = await load("webgpu");
    Object.assign(globalThis, globals);
    gpu ??= create(["enable-dawn-features=allow_unsafe_apis"]);
    const adapter = await gpu.requestAdapter();
    if (!adapter) return null;
    const { subgroupMinSize, subgroupMaxSize, subgroupMatrixConfigs = [] } = adapter.info;
    const matrices = [...subgroupMatrixConfigs].map((it) => [it.M, it.N, it.K, it.componentType, it.resultComponentType]);
    return { subgroupSizes: [subgroupMinSize, subgroupMaxSize], matrices };
  },

  // Each shader gets a device with only what its details ask for, so they are shown to be enough.
  async compile({ source, details }) {
    const adapter = await gpu.requestAdapter();
    const { required_features: requiredFeatures, required_limits: requiredLimits } = details;
    device = await adapter.requestDevice({ requiredFeatures, requiredLimits });
    device.pushErrorScope("validation");
    const module = device.createShaderModule({ code: source });
    const { messages } = await module.getCompilationInfo();
    await device.popErrorScope();
    if (messages.length) throw new Error([...messages].map((it) => `${it.lineNum}: ${it.message}`).join("\n"));
    return null;
  },

  async run({ source, details, buffers, uniforms, grid }) {
    if (!pipelines.has(source)) {
      if (pipelines.size >= 4) {
        for (const [old] of pipelines.values()) old.destroy();
        pipelines.clear();
      }
      await commands.compile({ source, details });
      const compute = { module: device.createShaderModule({ code: source }) };
      pipelines.set(source, [device, await device.createComputePipelineAsync({ layout: "auto", compute })]);
    }
    const [owner, pipeline] = pipelines.get(source);
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    const upload = (text, usage) => {
      const data = new Uint8Array(Buffer.from(text, "base64"));
      const buffer = owner.createBuffer({ size: data.length, usage: usage | COPY_SRC | COPY_DST });
      owner.queue.writeBuffer(buffer, 0, data);
      return buffer;
    };
    owner.pushErrorScope("validation");
    const arrays = buffers.map((text) => upload(text, STORAGE));
    const bound = uniforms ? [...arrays, upload(uniforms, UNIFORM)] : arrays;
    const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
    const encoder = owner.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, owner.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
    pass.dispatchWorkgroups(...grid);
    pass.end();
    const copies = arrays.map(({ size }) => owner.createBuffer({ size, usage: COPY_DST | MAP_READ }));
    arrays.forEach((buffer, at) => encoder.copyBufferToBuffer(buffer, 0, copies[at], 0, buffer.size));
    owner.queue.submit([encoder.finish()]);
    const error = await owner.popErrorScope();
    if (error) throw new Error(error.message);
    await Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ)));
    return copies.map((copy) => encode(copy.getMappedRange()));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: await commands[request.command](request) }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.formatted ?? error.message }));
  }
}
process.exit(0);
