import pytest

from tests.ui import lab


@pytest.fixture(scope="package")
def browser():
    pytest.importorskip("playwright")
    if not lab.find_chromium():
        pytest.skip("chromium is not on PATH")
    with lab.chromium() as running:
        from playwright.sync_api import expect

        expect.set_options(timeout=lab.TIMEOUT_MS / 3)
        yield running


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a result's exported page with no network. Any console error fails the test."""
    opened = []

    def open_(result, **options):
        file = tmp_path / f"page{len(opened)}.html"
        result.to_html(file, verbatim=True)
        page, problems = lab.new_page(browser, file.as_uri(), **options)
        opened.append((page, problems))
        page.goto(file.as_uri())
        page.locator(".nbprof-live, .nbprof-static").first.wait_for()
        if options.get("java_script_enabled", True):
            page.locator(".nbprof-live").wait_for()
        return page

    yield open_
    for page, problems in opened:
        page.context.close()
        assert problems == []
