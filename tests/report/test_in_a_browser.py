"""The pages of `evaluate`, `explain` and `audit`, in Chromium."""

import shutil

import pytest

from tests.support.images import write_tree
from tests.support.runs import train
from tests.support.using import printed

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>$a$ & " + "long" * 20


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def opened(browser, path, width):
    page, troubles = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: troubles.append(what))
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
    page.goto(path.as_uri())
    assert not troubles and page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("classes", [3, 345])
def test_the_pages(browser, classes, tmp_path, capsys):
    names = [MARKUP, *(f"class {number}" for number in range(1, classes))]
    files = [f"{domain}/{name}/{n}.png" for domain in ("collage", "pen") for name in names for n in range(2)]
    root, run = write_tree(tmp_path / "data", files), tmp_path / "run"
    train(root, run, "method=erm train.steps=1 data.split=stratified data.image_size=16 data.backend=torch")
    printed(capsys, "evaluate", run, "--html", tmp_path / "figures.html")
    printed(capsys, "explain", run, root / "pen" / MARKUP, "--out", tmp_path / "maps.html", "--class", MARKUP)
    assert (tmp_path / "figures.html").stat().st_size < 2e6
    for width in (1200, 380):
        page = opened(browser, tmp_path / "figures.html", width)
        for title in ("Confusion matrix", "Reliability diagram", "Accuracy against coverage"):
            assert page.get_by_alt_text(title).count() == 2
        assert 0 < page.locator(".gallery img").count() <= 48
        for summary in page.locator("summary").all():
            summary.click()
        rows = page.locator("table:has(th:text-is('recall')) tr:has(td):visible")
        assert rows.count() == 2 * classes and MARKUP in page.inner_text("body")
        page = opened(browser, tmp_path / "maps.html", width)
        assert page.locator("img").count() == 2 and MARKUP in page.inner_text("figcaption")


def test_the_pages_of_an_audit(browser, tmp_path, capsys):
    names = [MARKUP, *(f"class {number}" for number in range(1, 30))]
    files = [f"{domain}/{name}/{n}.png" for domain in ("collage", "pen") for name in names for n in range(2)]
    root, run = write_tree(tmp_path / "data", files), tmp_path / "run"
    train(root, run, "method=erm train.steps=1 data.split=stratified data.image_size=16 data.backend=torch")
    printed(capsys, "audit", run, root / "pen", "--out", tmp_path, "--label", 10)
    printed(capsys, "audit", run, "--out", tmp_path)
    for width in (1200, 380):
        page = opened(browser, tmp_path / "audit.html", width)
        assert [each.locator("img").count() for each in page.locator(".gallery").all()] == [12, 12, 10]
        page.locator("summary").click()
        assert page.locator("tr:has(td):visible").count() == 30 and MARKUP in page.inner_text("body")
        assert str(tmp_path) not in page.content()
        page = opened(browser, tmp_path / "wrong_labels.html", width)
        assert page.locator(".gallery img").count() == 6 and str(tmp_path) not in page.content()
