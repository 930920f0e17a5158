import os
import shutil

import numpy as np
import pytest

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image

VIEWPORT = {"width": 900, "height": 800}
# Records [text, x, y] of each text on a canvas since it was last resized, in place of reading it from the pixels.
RECORD_CANVAS_TEXT = """{
    const prototype = CanvasRenderingContext2D.prototype, { fillText, scale } = prototype;
    prototype.scale = function (...factors) { this.canvas.texts = []; scale.apply(this, factors); };
    prototype.fillText = function (text, x, y, ...rest) {
        const point = this.getTransform().transformPoint({ x, y });
        this.canvas.texts.push([text, point.x, point.y]);
        fillText.call(this, text, x, y, ...rest);
    };
}"""


@pytest.fixture(scope="session")
def create_phantom():
    """A factory of images of `values(x, y, z)`, on a grid with the voxel `axes`, centred on the world origin."""

    def create_image(values, shape=(34, 26, 22), axes=(2.0, 2.5, 3.0)):
        affine = create_affine_matrix(axes)
        affine[:3, 3] = -Grid(shape, affine).centre
        world = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return Image.from_array(values(*np.moveaxis(world, -1, 0)), affine)

    return create_image


@pytest.fixture
def metrics():
    return {
        "settings": {"stages": ["affine", "dense"], "metric": "auto", "restrict": None},
        "model_sha256": None,
        "stages": [
            {"name": "affine", "kept": "rigid", "seconds": 0.25},
            {"name": "dense", "kept": "dense", "seconds": 1.5},
        ],
        "before": {"local_ncc": 0.125, "folded_grid_pct": 0.0, "dice": None},
        "after": {"local_ncc": 0.75, "folded_grid_pct": 0.5, "dice": None},
        "verdict": "check",
        "reasons": ["Few of the images' edges line up."],
        "seconds": 2.0,
    }


@pytest.fixture(scope="package")
def browser_page():
    """An offline page of the Chromium on PATH."""
    executable = shutil.which("chromium")
    if executable is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport=VIEWPORT, offline=True, has_touch=True)
        page.add_init_script(RECORD_CANVAS_TEXT)
        yield page
        browser.close()


@pytest.fixture
def open_report(browser_page, tmp_path):
    """A function that opens HTML text from a file. A script error or a request for another file fails the test."""
    path, errors = tmp_path / "report_under_test.html", []

    def on_error(error):
        errors.append(error)

    def on_console(message):
        if message.type == "error":
            errors.append(message.text)

    def on_request(request):
        if request.url != path.as_uri() and not request.url.startswith("data:"):
            errors.append(request.url)

    listeners = {"pageerror": on_error, "console": on_console, "request": on_request}
    for event, listener in listeners.items():
        browser_page.on(event, listener)

    def open_page(text):
        path.write_text(text, encoding="utf-8")
        browser_page.goto(path.as_uri())
        browser_page.wait_for_selector("#script-required", state="hidden")
        return browser_page

    yield open_page
    browser_page.set_viewport_size(VIEWPORT)
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert not errors
