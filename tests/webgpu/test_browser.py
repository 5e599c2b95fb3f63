"""The example page runs an exported matmul and a 4-bit matvec in Chromium, from the manifest alone."""

import contextlib
import functools
import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from support import require_program

import coopmat as cm

PAGE = Path(__file__).parents[2] / "examples" / "browser"
FOLDERS = ("matmul", "matvec")

# Opens each copy of the page in turn, and posts what it shows once it has finished.
OBSERVER = """<!doctype html><body><script type="module">
const pages = {};
for (const name of NAMES) {
  const frame = Object.assign(document.createElement("iframe"), { src: `${name}/index.html` });
  document.body.append(frame);
  const status = () => frame.contentDocument.querySelector("#status");
  while (!status()?.className) await new Promise((wake) => setTimeout(wake, 50));
  const rows = [...frame.contentDocument.querySelector("tbody").rows];
  pages[name] = { status: status().textContent, rows: rows.map((row) => [...row.cells].map((it) => it.textContent)) };
}
await fetch("report", { method: "POST", body: JSON.stringify(pages) });
</script>"""

FLAGS = (
    "--headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)


def browse(chromium, site, profile):
    reports = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [chromium, *FLAGS.split(), f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/"]
        # It resolves no name, so it reaches nothing but this server.
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium brings its own Vulkan loader and driver.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("VK_", "LD_"))}
        browser = subprocess.Popen(command, env=environment, start_new_session=True)
        try:
            return reports.get(timeout=180)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.shutdown()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    chromium, site = require_program("chromium", "chromium-browser"), tmp_path_factory.mktemp("site")
    a, b = cm.Spec((200, 72), cm.float32), cm.Spec((72, 96), cm.float32)
    vector, weights = cm.Spec((1, 328), cm.float32), cm.Spec((96, 328), cm.QuantScheme("q4s", block=32)).mT
    plain, matvec = cm.plan(a, b, target="webgpu"), cm.plan(vector, weights, target="webgpu")
    naive = functools.partial(cm.plan, target="webgpu", strategy="naive")
    plans = {
        "plain": (plain, matvec),
        "transposed": (naive(a, cm.Spec((96, 72), cm.float32).mT), naive(vector, weights)),
        "altered": [naive(*operands, epilogue=lambda total: total + 0.02) for operands in [(a, b), (vector, weights)]],
        "missing": (),
    }
    for name, exports in plans.items():
        shutil.copytree(PAGE, site / name, ignore=shutil.ignore_patterns(*FOLDERS))
        for plan, folder in zip(exports, FOLDERS, strict=False):
            plan.export(site / name / folder)
    (site / "index.html").write_text(OBSERVER.replace("NAMES", json.dumps(list(plans))))
    return browse(chromium, site, tmp_path_factory.mktemp("profile"))


@pytest.mark.parametrize("name", ["plain", "transposed"])
def test_the_page_gets_the_right_answers_at_two_values_of_m_and_in_four_bits(pages, name):
    assert pages[name]["status"] == "Every answer is right."
    assert [(*row[:2], row[-1]) for row in pages[name]["rows"]] == [
        ("37×96×72", "f32", "0 of 3552"),
        ("200×96×72", "f32", "0 of 19200"),
        ("1×96×328", "q4s,block=32x1", "0 of 96"),
    ]


def test_the_page_notices_wrong_answers(pages):
    assert pages["altered"]["status"] == "Some answers are wrong."
    assert [row[-1] for row in pages["altered"]["rows"]] == ["3552 of 3552", "19200 of 19200", "96 of 96"]


def test_the_page_says_when_the_export_is_missing(pages):
    assert "matmul/manifest.json: 404" in pages["missing"]["status"]
