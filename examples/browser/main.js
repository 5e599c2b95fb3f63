// Multiplies random matrices at two values of M, and checks each element against doubles.
import { Launcher, padded } from "./launcher.js";

const ROWS = [37, 200];
const [N, K] = [96, 72];
const FLOAT32_EPSILON = 2 ** -23;

function matrix(launcher, name, sizes, fill) {
  const { strides, length } = launcher.layout(name, sizes);
  const data = Float32Array.from({ length: padded(4 * length) / 4 }, fill);
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const buffer = launcher.device.createBuffer({ size: data.byteLength, usage });
  launcher.device.queue.writeBuffer(buffer, 0, data);
  return { data, buffer, at: (row, column) => data[row * strides[0] + column * strides[1]] };
}

async function readBack(device, { buffer, data }) {
  const copy = device.createBuffer({ size: buffer.size, usage: GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  data.set(new Float32Array(copy.getMappedRange()));
}

async function multiply(launcher, m) {
  const sizes = { m, n: N, k: K };
  const [a, b] = ["a", "b"].map((name) => matrix(launcher, name, sizes, () => 2 * Math.random() - 1));
  const out = matrix(launcher, "out", sizes, () => NaN);
  launcher.device.pushErrorScope("validation");
  launcher.run({ ...sizes, alpha: 1 }, { a: a.buffer, b: b.buffer, out: out.buffer });
  const failure = await launcher.device.popErrorScope();
  if (failure) throw new Error(failure.message);
  await readBack(launcher.device, out);

  let [worst, wrong] = [0, 0];
  for (let row = 0; row < m; row++) {
    for (let column = 0; column < N; column++) {
      let [sum, magnitude] = [0, 0];
      for (let k = 0; k < K; k++) {
        const term = a.at(row, k) * b.at(k, column);
        sum += term;
        magnitude += Math.abs(term);
      }
      const error = Math.abs(out.at(row, column) - sum);
      worst = Math.max(worst, error);
      wrong += !(error <= K * FLOAT32_EPSILON * magnitude);
    }
  }
  return { worst, wrong, corner: [0, 1, 2].map((column) => out.at(0, column).toFixed(4)) };
}

const status = document.querySelector("#status");
try {
  const launcher = await Launcher.load(new URL("matmul/manifest.json", location.href));
  if (launcher.manifest.arrays.some(({ dtype }) => dtype !== "f32")) throw new Error("this page takes an f32 export");
  document.querySelector("#plan").textContent = launcher.manifest.description;
  let right = true;
  for (const m of ROWS) {
    const { worst, wrong, corner } = await multiply(launcher, m);
    const row = document.querySelector("tbody").insertRow();
    for (const text of [`${m}×${N}×${K}`, corner.join(", "), worst.toExponential(1), `${wrong} of ${m * N}`]) {
      row.insertCell().textContent = text;
    }
    right &&= wrong === 0;
  }
  status.textContent = right ? "Every answer is right." : "Some answers are wrong.";
  status.className = right ? "right" : "wrong";
} catch (error) {
  status.textContent = `Could not run: ${error.message}`;
  status.className = "wrong";
}
