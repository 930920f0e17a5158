import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backend_bases import KeyEvent, MouseEvent

from tests.helpers.segmentation import compute_dice, create_ball
from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.io.images import read_image
from transmorph.report import stroke_editor
from transmorph.workflows.segment.workflow import segment

matplotlib.use("agg")
EXPECTED_MASK = create_ball((50, 44, 11), (32, 15, 5), 10, (1, 1, 3))
# The image is RAS, so the axial view flips both axes.
IMAGE = Image.from_array(
    EXPECTED_MASK + np.random.default_rng(0).normal(0, 0.1, EXPECTED_MASK.shape), np.diag([1.0, 1, 3, 1])
)


def drag_mouse(figure, button, *voxels):
    figure.canvas.draw()
    positions = [figure.axes[0].transData.transform((49 - i, 43 - j)) for i, j in voxels]
    names = ["button_press_event", *["motion_notify_event"] * len(positions), "button_release_event"]
    for name, position in zip(names, [positions[0], *positions, positions[-1]], strict=True):
        figure.canvas.callbacks.process(name, MouseEvent(name, figure.canvas, *position, button))


def press_keys(figure, *keys):
    for key in keys:
        figure.canvas.callbacks.process("key_press_event", KeyEvent("key_press_event", figure.canvas, key))


def count_overlay_pixels(figure):
    return np.count_nonzero(figure.axes[0].images[1].get_array()[..., 3])


@pytest.fixture
def mock_event_loop(monkeypatch):
    """A function that replaces the event loop with a callback, which receives the open figure."""
    monkeypatch.setattr(stroke_editor, "_open_figure", lambda: pyplot.figure(figsize=(4, 4)))
    return lambda interact: monkeypatch.setattr(pyplot, "show", lambda block: interact(pyplot.gcf()))


def test_strokes_update_mask_and_are_saved(mock_event_loop, tmp_path):
    def interact(figure):
        drag_mouse(figure, 1, (28, 15), (36, 15))
        assert not count_overlay_pixels(figure)
        drag_mouse(figure, 3, (4, 4), (4, 38), (45, 38))
        pixel_count = count_overlay_pixels(figure)
        assert pixel_count == pytest.approx(EXPECTED_MASK[..., 5].sum(), rel=0.05)
        drag_mouse(figure, 3, (28, 21), (36, 21))
        assert count_overlay_pixels(figure) < pixel_count
        press_keys(figure, "u")
        assert count_overlay_pixels(figure) == pixel_count
        press_keys(figure, "up", "up")
        assert count_overlay_pixels(figure) == pytest.approx(EXPECTED_MASK[..., 3].sum(), rel=0.1)
        press_keys(figure, "v", "]", "enter")

    mock_event_loop(interact)
    result = segment(IMAGE, tmp_path / "mask.nii.gz", interactive=True)
    assert compute_dice(result.labels.numpy(), EXPECTED_MASK) > 0.97
    seeds = read_image(tmp_path / "mask_seeds.nii.gz").numpy()
    assert (seeds[32, 15, 5], seeds[4, 20, 5], seeds[32, 21, 5]) == (1, 2, 0)


@pytest.mark.parametrize(("key", "message"), [("escape", "Cancelled"), ("enter", "Draw both")])
def test_cancelled_or_incomplete_editor_writes_nothing(mock_event_loop, tmp_path, key, message):
    mock_event_loop(lambda figure: (drag_mouse(figure, 1, (30, 15)), press_keys(figure, key)))
    with pytest.raises(InputError, match=message):
        segment(IMAGE, tmp_path / "mask.nii.gz", interactive=True)
    assert not list(tmp_path.iterdir())


def test_missing_display_error_suggests_seeds_option():
    with pytest.raises(InputError, match=r"needs a display.*--seeds"):
        segment(IMAGE, interactive=True)
