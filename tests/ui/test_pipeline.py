"""A loader's stages in the explorer."""

from torch.utils.data import DataLoader

import nbprof
from tests.capture.pipeline.parts import Images
from tests.ui.screen import row


def test_a_loaders_details_list_its_stages(open_page):
    loader = DataLoader(Images(), batch_size=2)
    with nbprof.profile() as p:
        list(loader)
    page = open_page(p)
    row(page, "loader").click()
    stages = page.locator(".nbprof-details .nbprof-stages li")
    stages.first.wait_for()
    slowest = p.pipeline.sort_values("cpu_ms", ascending=False)
    assert stages.locator(".nbprof-code").all_inner_texts() == slowest.stage.tolist()
    assert stages.locator(".nbprof-muted").all_inner_texts() == [f"×{n}" for n in slowest.calls]
