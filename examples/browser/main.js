// Multiplies random matrices, plain and in 4 bits, and checks each element against doubles.
import { Launcher, padded } from "./launcher.js";

// For each export, the sizes to run it at.
const SIZES = {
  matmul: [37, 200].map((m) => ({ m, n: 96, k: 72 })),
  matvec: [{ m: 1, n: 96, k: 328 }],
};
const FLOAT32_EPSILON = 2 ** -23;

const signed = () => 2 * Math.random() - 1;

/** One of the manifest's arrays, here and on the device. `fill` is given each position along the contiguous axis. */
function matrix(launcher, name, sizes, fill, Elements = Float32Array) {
  const { strides, length } = launcher.layout(name, sizes);
  const [width, pitch] = [Elements.BYTES_PER_ELEMENT, Math.max(...strides)];
  const data = Elements.from({ length: padded(width * length) / width }, (_, index) => fill(index % pitch));
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const buffer = launcher.device.createBuffer({ size: data.byteLength, usage });
  launcher.device.queue.writeBuffer(buffer, 0, data);
  const at = (row, column) => data[row * strides[0] + column * strides[1]];
  return { data, buffer, buffers: { [name]: buffer }, at };
}

/** B as two planes: codes from -7 to 7, two to a byte along K with the first in the low half, and blocks' scales. */
function quantizedMatrix(launcher, { scheme, block, axis, order, planes }, sizes) {
  if (!/^q4s,block=\d+x\d+$/.test(scheme) || axis !== 0 || order.length) {
    throw new Error("this page takes q4s in blocks with f32 scales, stored [N, K] and not prepared");
  }
  // Past the last weight, planes are padded with zeros.
  const randomCode = (k) => (k < sizes.k ? (Math.floor(15 * Math.random()) - 7) & 15 : 0);
  const randomByte = (byte) => randomCode(2 * byte) | (randomCode(2 * byte + 1) << 4);
  const codes = matrix(launcher, planes.codes, sizes, randomByte, Uint8Array);
  const scales = matrix(launcher, planes.scales, sizes, (at) => (at * block[0] < sizes.k ? Math.random() / 7 : 0));
  const at = (k, column) => {
    const code = (codes.at(k >> 1, column) >> (4 * (k & 1))) & 15;
    return ((code ^ 8) - 8) * scales.at(Math.floor(k / block[0]), Math.floor(column / block[1]));
  };
  return { buffers: { ...codes.buffers, ...scales.buffers }, at };
}

async function readBack(device, { buffer, data }) {
  const copy = device.createBuffer({ size: buffer.size, usage: GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  data.set(new Float32Array(copy.getMappedRange()));
}

async function multiply(launcher, sizes) {
  const encoded = launcher.manifest.encoded?.find(({ name }) => name === "b");
  const a = matrix(launcher, "a", sizes, signed);
  const b = encoded ? quantizedMatrix(launcher, encoded, sizes) : matrix(launcher, "b", sizes, signed);
  const out = matrix(launcher, "out", sizes, () => NaN);
  launcher.device.pushErrorScope("validation");
  launcher.run({ ...sizes, alpha: 1 }, { ...a.buffers, ...b.buffers, ...out.buffers });
  const failure = await launcher.device.popErrorScope();
  if (failure) throw new Error(failure.message);
  await readBack(launcher.device, out);

  let [worst, wrong] = [0, 0];
  for (let row = 0; row < sizes.m; row++) {
    for (let column = 0; column < sizes.n; column++) {
      let [sum, magnitude] = [0, 0];
      for (let k = 0; k < sizes.k; k++) {
        const term = a.at(row, k) * b.at(k, column);
        sum += term;
        magnitude += Math.abs(term);
      }
      const error = Math.abs(out.at(row, column) - sum);
      worst = Math.max(worst, error);
      wrong += !(error <= sizes.k * FLOAT32_EPSILON * magnitude);
    }
  }
  const corner = [0, 1, 2].map((column) => out.at(0, column).toFixed(4));
  return { type: encoded?.scheme ?? "f32", corner, worst, wrong };
}

const status = document.querySelector("#status");
try {
  let right = true;
  for (const [folder, cases] of Object.entries(SIZES)) {
    const launcher = await Launcher.load(new URL(`${folder}/manifest.json`, location.href));
    if (launcher.manifest.arrays.some(({ name, dtype }) => dtype !== "f32" && name !== "b.codes")) {
      throw new Error("this page takes f32 exports");
    }
    document.querySelector("#plan").textContent += `${launcher.manifest.description}\n`;
    for (const { m, n, k } of cases) {
      const { type, corner, worst, wrong } = await multiply(launcher, { m, n, k });
      const row = document.querySelector("tbody").insertRow();
      const cells = [`${m}×${n}×${k}`, type, corner.join(", "), worst.toExponential(1), `${wrong} of ${m * n}`];
      for (const text of cells) row.insertCell().textContent = text;
      right &&= wrong === 0;
    }
  }
  status.textContent = right ? "Every answer is right." : "Some answers are wrong.";
  status.className = right ? "right" : "wrong";
} catch (error) {
  status.textContent = `Could not run: ${error.message}`;
  status.className = "wrong";
}
