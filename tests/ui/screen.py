"""Reading and working the explorer as a user would. `scope` is a page or a locator."""

from pathlib import Path


def row(scope, path):
    return scope.locator(f'[role=row][data-path="{path}"]')


def cells(scope, path):
    """The row's text under each heading."""
    headings = scope.get_by_role("columnheader").all_text_contents()
    return dict(
        zip(headings, row(scope, path).get_by_role("gridcell").all_text_contents(), strict=True)
    )


def paths(scope):
    return scope.locator("[role=row][data-path]").evaluate_all(
        "rows => rows.map(row => row.dataset.path)"
    )


def labels(scope):
    return scope.locator(".nbprof-label").all_text_contents()


def selected(scope):
    return scope.locator("[role=row][aria-selected=true]")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def sort_by(scope, heading):
    scope.get_by_role("columnheader", name=heading, exact=True).click()


def choose(scope, name, label):
    scope.get_by_role("combobox", name=name).select_option(label=label)


def download(page, scope, choice=None):
    with page.expect_download() as started:
        if choice:
            press(scope, "Choose rows to download")
            scope.get_by_role("menuitem", name=choice).click()
        else:
            press(scope, "CSV")
    return Path(started.value.path()).read_bytes().decode()


def chart(scope, title):
    """The traces of the chart, once its title contains `title`."""
    scope.locator(".nbprof-plot .gtitle", has_text=title).wait_for()
    return scope.locator(".nbprof-plot").evaluate("plot => plot.data")
