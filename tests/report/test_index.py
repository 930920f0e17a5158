"""A cohort's index in Chromium, and its thumbnails."""

import io

import numpy as np
import pypdfium2
import pytest
from PIL import Image as Pillow

from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.transform import Affine
from transmorph.report.html.index import CohortIndexEntry, render_index
from transmorph.report.html.page import render_report
from transmorph.report.html.scene import ReportScene
from transmorph.report.html.thumbnail import render_thumbnail

MARKUP = "<img src=x onerror=alert(1)></section>&amp;\"'"


def create_entry(name, status="ok", directory="a", reasons=()):
    scores = None if status == "error" else {"dice": 0.5}
    return CohortIndexEntry(name, directory, status, reasons, reasons, scores, {"dice": 0.25}, 4.0, "low Dice")


def open_index(browser_page, directory, entries):
    (directory / "index.html").write_text(render_index(entries), encoding="utf-8")
    browser_page.goto((directory / "index.html").as_uri())
    return browser_page


def test_index_escapes_text_and_links_to_case_directories(browser_page, tmp_path):
    directory = tmp_path / "é (a)+b=c, d@e"
    directory.mkdir()
    (directory / "report.html").write_text("<title>the report</title>")
    Pillow.new("RGB", (30, 10)).save(directory / "thumbnail.jpg")
    open_index(
        browser_page,
        tmp_path,
        [create_entry(MARKUP, "error", reasons=[MARKUP]), create_entry(MARKUP, "check", directory.name)],
    )
    assert browser_page.inner_text("main").count(MARKUP) == 4
    assert browser_page.eval_on_selector_all(
        "img", "images => Promise.all(images.map(img => img.decode().then(() => img.naturalWidth)))"
    ) == [30]
    browser_page.click("#modes .check")
    assert [row.is_visible() for row in browser_page.locator(".case").all()] == [False, True]
    browser_page.click(".check h2 a")
    assert browser_page.title() == "the report"


@pytest.fixture
def cohort_entries():
    rows = [
        ("broken", "error", None, None),
        ("sub-10 & é#?", "check", 3.5, {"dice": 0.4, "tre_mm": 2.0}),
        ("sub-9", "ok", 5.0, {"dice": 0.7, "tre_mm": 11.0}),
        ("other", "ok", 1.0, {"dice": 0.8}),
        ("sub-2", "ok", 0.0, {"dice": 0.6, "tre_mm": 3.0}),
    ]
    return [
        CohortIndexEntry(name, f"case{index}", status, (), (), scores, {"dice": 0.25}, distance, f"reason {index}")
        for index, (name, status, distance, scores) in enumerate(rows)
    ]


def read_case_ids(page):
    return page.locator(".case:visible h2 > :last-child").all_text_contents()


def test_index_sorts_searches_and_filters(browser_page, tmp_path, cohort_entries):
    page, ids = open_index(browser_page, tmp_path, cohort_entries), np.array([entry.id for entry in cohort_entries])
    assert page.locator(".check dd").all_text_contents() == ["3.5", "0.250 → 0.400", "2.000"]
    assert page.get_by_role("img", name="sub-9: fixed edges").count() == 1
    orders = {"id": [0, 3, 4, 2, 1], "distance": [2, 1, 3, 4, 0], "": [0, 1, 2, 3, 4], "dice": [1, 4, 2, 3, 0]}
    for key, order in (orders | {"tre_mm": [2, 4, 1, 0, 3]}).items():
        page.select_option("select", key)
        assert read_case_ids(page) == ids[order].tolist()
    page.get_by_label("Reversed").check()
    assert read_case_ids(page) == ids[[1, 4, 2, 0, 3]].tolist()
    page.get_by_label("Search by ID").fill(" SUB-")
    assert read_case_ids(page) == ids[[1, 4, 2]].tolist()
    page.get_by_label("Outliers only").check()
    assert read_case_ids(page) == ids[[1, 2]].tolist()


def test_report_opened_from_index_names_case_and_keeps_filter(
    browser_page, tmp_path, cohort_entries, create_phantom, metrics
):
    image = create_phantom(lambda x, y, z: x * y, (12, 10, 1))
    report = render_report(ReportScene(image, image, Affine(), Affine()), metrics)
    for entry in cohort_entries:
        (tmp_path / entry.directory_name).mkdir()
        (tmp_path / entry.directory_name / "report.html").write_text(report, encoding="utf-8")
    page, expected_ids = open_index(browser_page, tmp_path, cohort_entries), ["sub-10 & é#?", "sub-2", "sub-9"]
    page.select_option("select", "dice")
    page.get_by_label("Search by ID").fill("sub")
    page.get_by_role("link", name=expected_ids[0], exact=True).click()
    page.go_back()
    assert read_case_ids(page) == expected_ids
    page.get_by_role("link", name=expected_ids[0], exact=True).click()
    for index, case_id in zip((1, 4, 2), expected_ids, strict=True):
        page.get_by_role("heading", name=case_id).wait_for()
        assert f"/case{index}/report.html#" in page.url
        assert page.locator("#outlier:visible").all_inner_texts() == [f"Outlier in its cohort: reason {index}."] * (
            index != 4
        )
        assert page.is_visible("#next") == (index != 2)
        page.click("#next" if index != 2 else "#index")
    page.get_by_text("3 of 5 shown").wait_for()
    assert read_case_ids(page) == expected_ids


def test_printed_index_has_every_thumbnail_and_splits_no_case(browser_page, tmp_path):
    entries = [
        create_entry(f"sub-{index:02}", directory=f"{index}", reasons=[f"end-{index:02}"]) for index in range(24)
    ]
    for index in range(len(entries)):
        (tmp_path / f"{index}").mkdir()
        Pillow.new("RGB", (30, 10), (index, 0, 0)).save(tmp_path / f"{index}" / "thumbnail.jpg")
    # Chromium waits only briefly for the images that printing loads, which is too short on a busy machine.
    open_index(browser_page, tmp_path, entries).evaluate(
        "dispatchEvent(new Event('beforeprint')), Promise.all([...document.images].map(image => image.decode()))"
    )
    image_count = 0
    for page in pypdfium2.PdfDocument(browser_page.pdf(format="A4")):
        text, images = page.get_textpage().get_text_range(), list(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
        assert text.count("sub-") == text.count("end-") / 2 == len(images)
        image_count += len(images)
    assert image_count == len(entries)


def test_index_of_thousands_of_cases_is_small_and_loads_lazily(browser_page, tmp_path):
    open_index(
        browser_page, tmp_path, [create_entry(f"sub-{index:04}", directory=f"sub-{index:04}") for index in range(3000)]
    )
    assert (tmp_path / "index.html").stat().st_size < 3000 * 500
    assert browser_page.evaluate("[...document.images].filter(image => image.complete).length") < 100


@pytest.mark.parametrize("shape", [(34, 26, 22), (34, 26, 1)])
def test_thumbnail_edges_show_misalignment(create_phantom, shape):
    def create_ball(centre):
        return create_phantom(lambda x, y, z: 1.0 * (np.sqrt((x - centre) ** 2 + y**2 + z**2) < 18), shape)

    def measure_misalignment(transform):
        """Return the distance in pixels between the centroids of the edge ring and the disc, in the axial tile."""
        strip = np.asarray(
            Pillow.open(
                io.BytesIO(render_thumbnail(ReportScene(create_ball(0), create_ball(10), Affine(), transform)))
            ),
            int,
        )
        tile = np.split(strip, 3, 1)[0 if shape[2] > 1 else 2]
        assert tile[:20, :50].min(-1).max() > 200  # The label.
        tile = tile[20:]
        ring, disc = tile[..., 0] - tile[..., 2] > 120, tile[..., 2] > 128
        return np.linalg.norm(np.argwhere(ring).mean(0) - np.argwhere(disc).mean(0))

    assert measure_misalignment(Affine(create_affine_matrix(offset=(10, 0, 0)))) < 2
    assert measure_misalignment(Affine()) == pytest.approx(10 * 156 / 68, abs=3)
