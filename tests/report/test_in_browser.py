"""The report's rendering in Chromium, read back from its canvases."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pypdfium2
import pytest
from PIL import Image as Pillow
from scipy import ndimage

import transmorph as tm
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_field
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform
from transmorph.report.html import scene as scene_module
from transmorph.report.html.page import render_report
from transmorph.report.html.scene import ReportScene

ORANGE, CYAN, YELLOW = (255, 140, 0), (47, 224, 255), (255, 255, 0)
PERMUTED = np.array([[0, 0, 3.0], [-2.0, 0, 0], [0, 2.5, 0]])
AXES = {
    "RAS": np.diag([2.0, 2.5, 3.0]),
    "LPI": np.diag([-2.0, -2.5, -3.0]),
    "PSR": PERMUTED,
    "ILA": np.array([[0, -2.5, 0], [0, 0, 3.0], [-2.0, 0, 0]]),
    "oblique": create_rotation_matrix(np.array([0.2, -0.15, 0.5])) @ PERMUTED,
    "sheared": np.array([[-2.0, 0, 0], [0, 2.5, 1.2], [0, 0, 3.0]]),
}


def evaluate_after_drawing(page, selector, expression):
    """Evaluate `expression` for each `node` that matches `selector`, once any pending frame is drawn."""
    page.evaluate("new Promise(requestAnimationFrame)")  # Before the selection, since drawing replaces some nodes.
    return page.eval_on_selector_all(selector, f"nodes => nodes.map(node => {expression})")


def read_canvases(page, selector):
    """Read the canvases in the elements that match `selector`, as (height, width, 3) arrays."""
    urls = evaluate_after_drawing(page, f"{selector} canvas", "node.toDataURL()")
    return [np.asarray(Pillow.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), int)[..., :3] for url in urls]


def read_slices(page, phase):
    """Read the panes of one phase, without the margins that contain their annotations."""
    return [canvas[24:-24, 28:-28] for canvas in read_canvases(page, f".{phase}")]


def read_texts(page, selector):
    """Return the (x, y) position of each text in each canvas in the elements that match `selector`."""
    canvases = evaluate_after_drawing(page, f"{selector} canvas", "node.texts")
    return [{text: np.array(position) for text, *position in texts} for texts in canvases]


def read_readout(page):
    """Return the numbers of each entry of the read-out."""
    rows = evaluate_after_drawing(page, "#readout div", "[...node.children].map(child => child.textContent)")
    return {name: np.array(re.findall(r"-?[\d.]+", value), float) for name, value in rows}


def read_legend(page, colour, scale=lambda value: value):
    """Return the value of the colour bar's closest colour, by interpolating `scale` of the tick labels."""
    (legend,), (texts,) = read_canvases(page, "#key"), read_texts(page, "#key")
    ticks = {float(text.lstrip("\u00d7")): xy for text, xy in texts.items() if re.fullmatch(r"\u00d7?[\d.]+", text)}
    columns, rows = np.array(list(ticks.values())).T
    bar = legend[int(rows[0]) - 16, int(columns[0]) : int(columns[-1])]
    distances = np.abs(bar - colour).max(-1)
    assert distances.min() < 4
    return np.interp(int(columns[0]) + distances.argmin() + 0.5, columns, scale(np.array(list(ticks))))


def press_control(page, name):
    """Activate a mode or a button. A real click would take several frames."""
    page.locator("#modes, #tools").get_by_text(name, exact=True).dispatch_event("click")


def locate_pane(page, index):
    """Scroll a pane of the second row into view, and return its centre in the viewport."""
    function = "node => (node.scrollIntoView({block: 'center'}), node.getBoundingClientRect())"
    box = page.locator(".after canvas").nth(index).evaluate(function)
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def measure_scale(canvas, texts):
    """Return the pixels per unit of length that a pane's scale bar states."""
    (label,) = (text for text in texts if text.endswith((" mm", " pixels")))
    row = canvas[-6, : canvas.shape[1] // 3, 2]
    return row.sum() / row.max() / float(label.split()[0])


def match_colour(canvas, rgb):
    """Return the mask of pixels with the hue of `rgb`, including anti-aliased lines blended with grey."""
    chroma, expected_chroma = canvas - canvas.mean(-1, keepdims=True), rgb - np.mean(rgb)
    strength = np.linalg.norm(chroma, axis=-1)
    return (strength > 40) & (chroma @ expected_chroma > 0.97 * strength * np.linalg.norm(expected_chroma))


def measure_offset(mask):
    """Return the (x, y) offset in pixels from the canvas centre to the centroid of `mask`."""
    assert mask.any()
    return (np.argwhere(mask).mean(0) - (np.array(mask.shape) - 1) / 2)[::-1]


def measure_extent(mask):
    return np.ptp(np.argwhere(mask), axis=0)[::-1] + 1


def evaluate_ball(x, y, z, radius=22):
    return np.clip((radius - np.sqrt(x**2 + y**2 + z**2)) / 3 + 0.5, 0, 1)


def evaluate_marked_ball(x, y, z):
    """Evaluate a ball that is red on the left, green at the anterior and blue at the superior pole."""
    return (evaluate_ball(x, y, z)[..., None] * (90 + 160 * np.stack([x < -8, y > 8, z > 8], axis=-1))).astype(np.uint8)


@pytest.fixture
def translated_scene(create_phantom):
    """A ball, a copy translated 6 mm to the left, and the transform between them."""
    fixed, moving = create_phantom(evaluate_ball), create_phantom(lambda x, y, z: evaluate_ball(x + 6, y, z))
    labels = [replace(image, data=(image.data > 0.5).byte()) for image in (fixed, moving)]
    return ReportScene(fixed, moving, Affine(), Affine(create_affine_matrix(offset=(-6, 0, 0))), *labels)


@pytest.mark.parametrize("orientation", AXES)
def test_report_orientation_labels_and_aspect_ratio_are_correct(orientation, create_phantom, metrics, open_report):
    fixed, moving = (
        replace(create_phantom(evaluate_marked_ball, axes=axes), colour=True) for axes in (AXES[orientation], PERMUTED)
    )
    page = open_report(render_report(ReportScene(fixed, moving, Affine(), Affine()), metrics))
    press_control(page, "Crosshair")
    press_control(page, "Side by side")
    centre = np.array(read_canvases(page, ".after")[0].shape[1::-1]) / 2
    label_positions = [
        {text[0]: position - centre for text, position in texts.items() if text.isupper()}
        for texts in read_texts(page, ".after")
    ]
    assert [set(letters) for letters in label_positions] == [set("LRAP"), set("LRSI"), set("APSI")]
    for phase in ("before", "after"):  # The fixed and the moving image.
        for canvas, letters in zip(read_slices(page, phase), label_positions, strict=True):
            width, height = measure_extent(canvas.min(-1) > 45)
            assert width / height == pytest.approx(1, abs=0.08)
            for channel, letter in enumerate("LAS"):
                if letter in letters:
                    marker = measure_offset(canvas[..., channel] > 170)
                    assert max(letters, key=lambda name: marker @ letters[name] / np.hypot(*letters[name])) == letter


def test_each_mode_draws_another_picture_and_flicker_alternates(translated_scene, metrics, open_report):
    page = open_report(render_report(translated_scene, metrics))
    renderings = {}
    for mode in ("Edges", "Checkerboard", "Labels", "Deformed grid", "Jacobian", "Moving", "Side by side"):
        press_control(page, mode)
        renderings[mode] = np.array([read_slices(page, phase)[0] for phase in ("before", "after")])
        assert page.locator("#help p:visible").count() == 1
    assert len({rendering.tobytes() for rendering in renderings.values()}) == len(renderings)
    press_control(page, "Flicker")
    for caption, mode in (("Fixed", "Side by side"), ("Before", "Moving")):
        function = """caption => {
            const canvas = document.querySelector(".before canvas");
            return canvas.texts[0][0] === caption && document.querySelector("[value=flicker]").checked
                && canvas.toDataURL();
        }"""
        url = page.wait_for_function(function, arg=caption, polling=50).json_value()
        actual = np.asarray(Pillow.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))[24:-24, 28:-28, :3]
        np.testing.assert_array_equal(actual, renderings[mode][0])


@pytest.mark.parametrize("is_downsampled", [False, True])
def test_readout_matches_transform(is_downsampled, create_phantom, metrics, open_report, monkeypatch):
    if is_downsampled:
        monkeypatch.setattr(scene_module, "_MAX_VOXEL_COUNTS", {3: 8000})
    image = create_phantom(evaluate_ball, axes=AXES["oblique"])
    field = create_random_field(image.grid, np.random.default_rng(0), rms_mm=3, smoothness_mm=20)
    transform = field.then(Affine(create_affine_matrix((1.2, 0.9, 1.1), (30, -20, 10))))
    page = open_report(render_report(ReportScene(image, image, Affine(), transform), metrics))
    voxels = set()
    for index, offset in enumerate([(-40, 25), (30, -35), (20, 45)]):
        page.mouse.click(*locate_pane(page, index) + offset)
        readout = read_readout(page)
        voxels.add(tuple(readout["Voxel"]))
        position = apply_affine(image.grid.affine, readout["Voxel"])
        displacement = transform.map_points(position) - position
        steps = image.grid.affine[:3, :3].T
        derivatives = (transform.map_points(position + steps) - transform.map_points(position - steps)) / 2
        np.testing.assert_allclose(readout["Position, RAS"], position, atol=0.051)
        np.testing.assert_allclose(readout["Displacement"], [np.linalg.norm(displacement), *displacement], atol=0.2)
        np.testing.assert_allclose(readout["Jacobian"], np.linalg.det(derivatives) / np.linalg.det(steps), rtol=0.03)
    assert len(voxels) == 3


def test_crosshair_links_planes_and_reaches_every_slice(create_phantom, metrics, open_report):
    image = create_phantom(evaluate_ball, axes=AXES["PSR"])
    image.data[0, 13, 15, 8] = 0
    position = apply_affine(image.grid.affine, (13, 15, 8))
    page = open_report(render_report(ReportScene(image, image, Affine(), Affine()), metrics))
    press_control(page, "Moving")
    assert evaluate_after_drawing(page, ".view input", "[node.min, node.max]") == [["", "25"], ["", "33"], ["", "21"]]
    page.locator(".view input").first.fill("15")
    scale = measure_scale(read_canvases(page, ".after")[0], read_texts(page, ".after")[0])
    page.mouse.click(*locate_pane(page, 0) - scale * position[:2])
    assert read_readout(page)["Voxel"].tolist() == [13, 15, 8]
    for canvas, axes in zip(read_slices(page, "after"), ([0, 1], [0, 2], [1, 2]), strict=True):
        is_green = canvas[..., 1] - canvas[..., 0] > 40
        crosshair = [is_green.sum(axis).argmax() - (canvas.shape[1 - axis] - 1) / 2 for axis in (0, 1)]
        np.testing.assert_allclose(crosshair, -scale * position[axes], atol=1.5)
        x, y = (np.array(canvas.shape[1::-1]) // 2 - scale * position[axes]).round().astype(int)
        assert canvas[y, x, 0] < 100 < 200 < canvas[y + 12, x + 12, 0]  # The black voxel is in the crosshair's gap.
    # In the axial pane, right is the subject's left, and up is anterior.
    for key, step in {"ArrowRight": (-3, 0, 0), "ArrowUp": (0, 2, 0), "PageUp": (0, 0, 2.5)}.items():
        page.keyboard.press(key)
        position += step
        np.testing.assert_allclose(read_readout(page)["Position, RAS"], position, atol=0.051)
    page.mouse.wheel(0, 100)
    page.wait_for_function("document.querySelector('.view input').value === '15'")


def test_mouse_keyboard_and_touch_zoom_and_pan(create_phantom, metrics, open_report):
    image = create_phantom(lambda x, y, z: evaluate_ball(x, y, z, radius=8))
    page = open_report(render_report(ReportScene(image, image, Affine(), Affine()), metrics))
    press_control(page, "Moving")
    centre, session = locate_pane(page, 0), page.context.new_cdp_session(page)

    def measure_ball():
        """Return the diameter and the offset of the ball in the axial pane, and check the scale bar."""
        ball = read_slices(page, "after")[0][..., 0] > 128
        diameter = np.sqrt(4 * ball.sum() / np.pi)
        scale = measure_scale(read_canvases(page, ".after")[0], read_texts(page, ".after")[0])
        assert diameter / scale == pytest.approx(16, rel=0.06)
        return np.array([diameter, *measure_offset(ball)])

    def touch_points(event_type, *offsets):
        points = [dict(zip("xy", (centre + offset).tolist(), strict=True)) for offset in offsets]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})

    diameter = measure_ball()[0]
    page.touchscreen.tap(*centre + np.array([-50, 50]))
    voxel = read_readout(page)["Voxel"]
    np.testing.assert_allclose(read_readout(page)["Position, RAS"][:2], np.array([50, -50]) * 16 / diameter, atol=1.6)
    touch_points("touchStart", (-20, 0), (20, 0))
    touch_points("touchMove", (-30, 20), (50, 20))
    touch_points("touchEnd")
    np.testing.assert_allclose(measure_ball(), (2 * diameter, 10, 20), atol=2)
    page.keyboard.down("Shift")
    page.mouse.move(*centre)
    page.mouse.down()
    page.mouse.move(*centre + np.array([-10, -20]))
    page.mouse.up()
    page.keyboard.press("ArrowRight")
    page.keyboard.up("Shift")
    np.testing.assert_allclose(measure_ball(), (2 * diameter, -30, 0), atol=2)
    page.keyboard.press("0")
    page.mouse.move(*centre)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.evaluate("new Promise(requestAnimationFrame)")
    np.testing.assert_allclose(measure_ball(), (1.25 * diameter, 0, 0), atol=2)
    np.testing.assert_array_equal(read_readout(page)["Voxel"], voxel)


def test_ct_presets_and_window_controls_set_grey_levels(create_phantom, metrics, open_report):
    image = create_phantom(lambda x, y, z: np.select([x < -20, x < 0, x < 20], [-1000.0, 20, 60], 900))
    page = open_report(render_report(ReportScene(image, image, Affine(), Affine()), metrics))
    press_control(page, "Side by side")

    def read_grey_levels(phase):
        canvas = read_slices(page, phase)[0]
        return canvas[20, [canvas.shape[1] // 2 + 30, canvas.shape[1] // 2 - 30], 0]

    for preset, level, width in (("Lung", -600, 1500), ("Brain", 40, 80), ("Soft tissue", 40, 400)):
        press_control(page, preset)
        expected = 255 * ((np.array([20, 60]) - level) / width + 0.5)
        np.testing.assert_allclose([read_grey_levels("before"), read_grey_levels("after")], [expected] * 2, atol=5)
    page.get_by_label("Moving level").fill("140")
    np.testing.assert_allclose([read_grey_levels("before"), read_grey_levels("after")], [expected, (51, 76)], atol=5)
    page.mouse.move(*(centre := locate_pane(page, 0)))
    page.mouse.down(button="right")
    page.mouse.move(*centre + np.array([0, 50]))
    page.mouse.up(button="right")
    assert (read_grey_levels("before") < expected - 30).all()


def test_contours_show_misalignment_only_before(translated_scene, metrics, open_report):
    page = open_report(render_report(translated_scene, metrics))
    press_control(page, "Crosshair")
    scale = measure_scale(read_canvases(page, ".after")[0], read_texts(page, ".after")[0])
    edges = match_colour(read_slices(page, "before")[0], ORANGE)
    np.testing.assert_allclose(measure_extent(edges), 44 * scale, rtol=0.07)
    np.testing.assert_allclose(measure_offset(edges), 0, atol=0.3 * 6 * scale)

    press_control(page, "Labels")
    before, after = (read_slices(page, phase)[0] for phase in ("before", "after"))
    for canvas, rgb, right in ((before, ORANGE, 0), (before, CYAN, 6 * scale), (after, CYAN, 0)):
        points = np.argwhere(match_colour(canvas, rgb))
        middle = (points.min(0) + points.max(0) + 1 - canvas.shape[:2]) / 2
        np.testing.assert_allclose(middle, (0, right), atol=2)


def test_jacobian_colours_match_legend_on_any_anatomy_and_mark_folding(create_phantom, metrics, open_report):
    def evaluate_displacement(x, y, z):
        """Scale x by 1.52 on the left and by 0.5 on the right, and fold a strip at the far right."""
        return np.stack([np.interp(x, (-34, 0, 22, 34), (-34 * 0.52, 0, -11, -35)), 0 * y, 0 * z], axis=-1)

    image, field = create_phantom(evaluate_ball), DisplacementFieldTransform(create_phantom(evaluate_displacement))
    page = open_report(render_report(ReportScene(image, image, Affine(), field), metrics))
    press_control(page, "Crosshair")
    press_control(page, "Jacobian")
    assert "Volume ratio, moving / fixed" in read_texts(page, "#key")[0]
    axial = read_canvases(page, ".after")[0]
    for row in (axial[len(axial) // 2 + 12], axial[30]):  # Through the bright ball, and through the background.
        row = row[row.any(-1)]
        for fraction, expected in ((0.65, 1.52), (0.35, 0.5)):
            assert np.exp(read_legend(page, row[int(fraction * len(row))], np.log)) == pytest.approx(expected, rel=0.03)
        assert match_colour(row, YELLOW).nonzero()[0].max() / len(row) == pytest.approx(12 / 68, abs=0.04)
    press_control(page, "Worst fold")
    assert read_readout(page)["Position, RAS"][0] > 22
    assert page.locator("#readout dd").nth(3).inner_text() == "folded"


def test_maps_match_their_legends_and_buttons_go_to_worst_spots(create_phantom, metrics, open_report):
    def create_blob(x0, y0, z0):
        return create_phantom(lambda x, y, z: evaluate_ball(x - x0, y - y0, z - z0, radius=6)).data

    image = create_phantom(evaluate_ball)
    plateaus = create_phantom(lambda x, y, z: np.where(x < 0, 1.0, 3.0)).data
    # The larger maximum is outside the anatomy.
    uncertainty = plateaus + 3 * create_blob(9, -8, 6) + 9 * create_blob(-28, 26, 26)
    maps = {
        "uncertainty": uncertainty,
        "appearance_uncertainty": plateaus / 100,
        "</script><b id=injected>": plateaus,
        "unmatched": ((create_blob(-9, 8, -6) > 0.5) * 2).byte(),
    }
    maps = {name: replace(image, data=data) for name, data in maps.items()}
    metrics["poorest_match"] = {"position_mm": [-7, -9, 5]}
    page = open_report(render_report(ReportScene(image, image, Affine(), Affine(), maps=maps), metrics))
    assert page.locator("#injected").count() == 0
    for mode, title, factor in (
        ("Uncertainty", "Uncertainty radius, mm", 1),
        ("Appearance SD", "SD of the warped image, fraction of its range", 0.01),
        ("</script><b id=injected>", "</script><b id=injected>", 1),
    ):
        press_control(page, mode)
        assert title in read_texts(page, "#key")[0]
        axial = read_slices(page, "after")[0]
        for offset, expected in ((30, factor), (-30, 3 * factor)):
            colour = axial[len(axial) // 2 - 30, axial.shape[1] // 2 + offset]
            assert read_legend(page, colour) == pytest.approx(expected, rel=0.04)
    spots = {"Poorest match": (-7, -9, 5), "Highest uncertainty": (9, -8, 6), "Unmatched tissue": (-9, 8, -6)}
    for button, expected in spots.items():
        press_control(page, button)
        assert np.linalg.norm(read_readout(page)["Position, RAS"] - expected) < 6
    for canvas in read_slices(page, "after"):
        np.testing.assert_allclose(measure_offset(match_colour(canvas, CYAN)), 0, atol=15)
    assert page.locator("#modes :checked").get_attribute("value") == "unmatched"
    page.set_viewport_size({"width": 390, "height": 600})
    page.get_by_role("button", name="Highest uncertainty").click()
    for selector in ("#legend", "#modes label:has([value=map0])"):
        box = page.locator(selector).bounding_box()
        assert 0 <= round(box["y"]) < 300 and round(box["x"] + box["width"]) <= 390


def test_saved_and_printed_figures_keep_proportions_and_scale_bar(translated_scene, metrics, open_report):
    page = open_report(render_report(translated_scene, metrics))
    press_control(page, "Crosshair")
    press_control(page, "Jacobian")
    with page.expect_download() as download:
        press_control(page, "Save figure")
    saved = Pillow.open(download.value.path()).convert("RGBA")
    assert saved.getextrema()[3] == (255, 255) and saved.width >= 2000
    pdf = pypdfium2.PdfDocument(page.pdf(format="A4"))
    for figure in (saved.reduce(3), pdf[0].render(scale=2).to_pil()):
        pixels = np.asarray(figure.convert("RGB"), int)
        components, _ = ndimage.label(pixels.max(-1) < 128)
        panes = [box for box in ndimage.find_objects(components) if min(pixels[box].shape[:2]) > 200]
        assert len(panes) == 6
        for box in panes[:3]:
            bright = pixels[box].min(-1) > 127
            shapes = [bright[part].shape for part in ndimage.find_objects(ndimage.label(bright)[0])]
            height, width = max(shapes, key=min)
            bar_length = max(length for thickness, length in shapes if thickness < 5)
            assert width / height == pytest.approx(1, abs=0.03)
            assert 10 * width / bar_length == pytest.approx(44, rel=0.04)  # The bar is 10 mm long.
        assert match_colour(pixels[panes[-1][0].stop :], YELLOW).any()  # The legend's swatch for folds.


def test_phone_shows_picture_on_first_screen_and_legend_on_one_line(translated_scene, metrics, open_report):
    metrics["reasons"] *= 20
    page = open_report(render_report(translated_scene, metrics))
    page.set_viewport_size({"width": 390, "height": 600})
    press_control(page, "Jacobian")
    (texts,) = read_texts(page, "#key")
    ticks = np.array([position for text, position in texts.items() if text.startswith("\u00d7")])
    assert len(ticks) == 5 and np.ptp(ticks[:, 1]) == 0 and np.diff([*ticks[:, 0], texts["folded"][0], 350]).min() > 30
    for selector in (".after", "#status"):
        box = page.locator(selector).first.bounding_box()
        assert box["y"] >= 0 and box["y"] + box["height"] < 600
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_grid_deforms_with_moving_image(translated_scene, metrics, open_report):
    page = open_report(
        render_report(replace(translated_scene, transform=Affine(create_affine_matrix((0.5, 1, 1)))), metrics)
    )
    press_control(page, "Crosshair")
    press_control(page, "Deformed grid")
    line_spacings = []
    for phase in ("before", "after"):
        canvas = read_slices(page, phase)[0]
        vertical = (canvas[..., 2] - canvas[..., 0] > 60).mean(0) > 0.6
        line_spacings.append(np.diff((np.diff(vertical.astype(int)) > 0).nonzero()[0]).mean())
    assert line_spacings[1] / line_spacings[0] == pytest.approx(2, rel=0.05)


def test_raster_image_is_upright_and_coloured_without_orientation_labels(tmp_path, open_report):
    pixels = np.full((60, 100, 3), 120, np.uint8)
    pixels[:20, :30] = 250, 20, 20
    Pillow.fromarray(pixels).save(tmp_path / "slide.png")
    page = open_report(tm.register(tmp_path / "slide.png", tmp_path / "slide.png", stages=[]).report())
    press_control(page, "Moving")
    (canvas,), (texts,) = read_canvases(page, ".before"), read_texts(page, ".before")
    scale = measure_scale(canvas, texts)
    grey = np.abs(canvas - 120).max(-1) < 10
    extent = np.array([(grey.sum(axis) > 40).sum() for axis in (0, 1)])
    np.testing.assert_allclose(extent / scale, (100, 60), rtol=0.02)
    np.testing.assert_allclose(measure_offset(match_colour(canvas, (250, 20, 20))) / extent, (-0.35, -1 / 3), atol=0.02)
    assert set(texts) == {"Before", "20 pixels"}
    assert page.locator(".view input:visible, [value=labels]").count() == 0
    page.mouse.click(*locate_pane(page, 0) + scale * np.array([20.5, -9.5]))
    assert read_readout(page)["Column, row"].tolist() == [70, 20]


def test_report_shows_scores_stages_and_escaped_settings(translated_scene, metrics, open_report):
    text = "</script><b id=injected>=1+1 {{ 7 * 7 }} é &amp;"
    metrics["settings"]["metric"] = metrics["stages"][1]["name"] = text
    page = open_report(render_report(translated_scene, metrics))
    assert page.locator("#injected").count() == 0
    assert page.locator("#settings td").all_inner_texts() == [text, "none"]
    assert page.locator("#stages th").all_inner_texts()[:2] == ["affine (kept rigid)", f"{text} (kept dense)"]
    assert page.locator("#stages td").all_inner_texts() == ["0.25 s", "1.50 s", "2.00 s"]
    assert page.locator(".values").all_inner_texts() == ["0.125 → 0.750 better", "0.000% → 0.500% worse"]
