// Runs what coopmat exported for WebGPU, knowing only its manifest. docs/export.md specifies the format.

const OPERATORS = {
  add: (x, y) => x + y,
  multiply: (x, y) => x * y,
  divide: (x, y) => Math.floor(x / y),
  divide_up: (x, y) => Math.ceil(x / y),
  minimum: Math.min,
  maximum: Math.max,
};
const SETTERS = { i32: "setInt32", u32: "setUint32", f32: "setFloat32" };

/** A buffer's size must be a multiple of 16 bytes. */
export const padded = (bytes) => Math.max(1, Math.ceil(bytes / 16)) * 16;

function evaluate(formula, variables) {
  if (Array.isArray(formula)) {
    const [operator, ...operands] = formula;
    return OPERATORS[operator](...operands.map((operand) => evaluate(operand, variables)));
  }
  if (typeof formula !== "string") return formula;
  if (!variables.has(formula)) throw new Error(`no value was given for ${formula}`);
  return variables.get(formula);
}

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: ${response.status} ${response.statusText}`);
  return response;
}

/** A device with the features and limits that the launches ask for. */
async function requestDevice(launches) {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("this browser has no WebGPU adapter");
  const requiredLimits = {};
  for (const { details } of launches) {
    const { subgroupMinSize, subgroupMaxSize } = adapter.info;
    const size = details.subgroup_size;
    if (size && (subgroupMinSize !== size || subgroupMaxSize !== size)) throw new Error(`needs subgroups of ${size}`);
    for (const [name, limit] of Object.entries(details.required_limits)) {
      requiredLimits[name] = Math.max(requiredLimits[name] ?? 0, limit);
    }
  }
  const requiredFeatures = launches.flatMap(({ details }) => details.required_features);
  return adapter.requestDevice({ requiredFeatures, requiredLimits });
}

/** The start of each piece of a grid that may be too large for one dispatch. */
function* pieces(grid, limits) {
  for (let z = 0; z < grid[2]; z += limits[2])
    for (let y = 0; y < grid[1]; y += limits[1]) for (let x = 0; x < grid[0]; x += limits[0]) yield [x, y, z];
}

export class Launcher {
  /** Compiles the export whose manifest is at `url`. */
  static async load(url) {
    const manifest = await (await download(url)).json();
    if (manifest.version !== 1 || manifest.language !== "wgsl") throw new Error("not a version 1 export of WGSL");
    const device = await requestDevice(manifest.launches);
    const compile = async ({ source, entry_point: entryPoint }) => {
      const module = device.createShaderModule({ code: await (await download(new URL(source, url))).text() });
      return device.createComputePipelineAsync({ layout: "auto", compute: { module, entryPoint } });
    };
    const pipelines = await Promise.all(manifest.launches.map(compile));
    return Object.assign(new Launcher(), { manifest, device, pipelines });
  }

  /** The shape and strides of an array at these sizes, as dense as the export allows, and its length. */
  layout(name, sizes) {
    const { shape: formulas, unit_axis: unit, alignment } = this.manifest.arrays.find((it) => it.name === name);
    const shape = formulas.map((formula) => evaluate(formula, new Map(Object.entries(sizes))));
    const axes = [...shape.keys()].reverse().sort((x, y) => (y === unit) - (x === unit));
    const strides = [];
    let length = 1;
    for (const axis of axes) {
      strides[axis] = axis === unit ? 1 : Math.ceil(length / alignment) * alignment;
      length = strides[axis] * shape[axis];
    }
    return { shape, strides, length };
  }

  /** Submits the work. `values` holds sizes and numbers; each of `buffers` is laid out as `layout` says. */
  run(values, buffers) {
    const { manifest, device } = this;
    const variables = new Map(Object.entries(values));
    for (const { name, minimum, maximum, multiple } of manifest.sizes) {
      const size = evaluate(name, variables);
      if (size < minimum || size > maximum || size % multiple) throw new Error(`${name} cannot be ${size}`);
    }
    for (const { name, limit } of manifest.arrays) {
      const { strides, length } = this.layout(name, values);
      if (length > limit) throw new Error(`${name} cannot have ${length} elements`);
      variables.set(`${name}.offset`, 0);
      strides.forEach((stride, axis) => variables.set(`${name}.stride.${axis}`, stride));
    }
    const named = new Map(Object.entries(buffers));
    for (const { name, bytes, max_bytes: limit } of manifest.scratch) {
      const size = evaluate(bytes, variables);
      if (size > limit) throw new Error(`${name} cannot have ${size} bytes`);
      named.set(name, device.createBuffer({ size: padded(size), usage: GPUBufferUsage.STORAGE }));
    }

    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    manifest.launches.forEach((launch, number) => {
      const pipeline = this.pipelines[number];
      const grid = launch.grid.map((formula) => evaluate(formula, variables));
      pass.setPipeline(pipeline);
      for (const first of pieces(grid, launch.max_grid)) {
        first.forEach((start, axis) => variables.set(`first_workgroup.${axis}`, start));
        const bound = launch.bindings.map(({ buffer }) => named.get(buffer));
        if (launch.scalars.length) bound.push(this.#uniforms(launch.scalars, variables));
        const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
        pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
        pass.dispatchWorkgroups(...first.map((start, axis) => Math.min(launch.max_grid[axis], grid[axis] - start)));
      }
    });
    pass.end();
    device.queue.submit([encoder.finish()]);
  }

  #uniforms(scalars, variables) {
    const size = padded(4 * scalars.length);
    const buffer = this.device.createBuffer({ size, usage: GPUBufferUsage.UNIFORM, mappedAtCreation: true });
    const view = new DataView(buffer.getMappedRange());
    for (const { dtype, offset, value } of scalars) view[SETTERS[dtype]](offset, evaluate(value, variables), true);
    buffer.unmap();
    return buffer;
  }
}
