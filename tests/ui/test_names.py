"""Names that UTF-8 cannot hold reach the browser, and its CSV spells them as Python's does."""

import pytest

from tests.support.synthetic import make_profile
from tests.ui.screen import download

pytestmark = pytest.mark.browser


def test_the_csv_button_escapes_names_as_python_does(open_page):
    names = ["\udc80", "=\0", "\\u0000", "\\\ud800", "😀"]
    profile = make_profile({"net": 1.0} | {f"net/{name}": 1.0 for name in names})
    page = open_page(profile)
    assert download(page, page) == profile.to_csv()
