import shutil

import pytest

from esper.kasmina.kernels import why_unavailable, windows
from esper.kasmina.kernels.library import COMPILERS


@pytest.fixture(autouse=True, scope="session")
def _built(_own_cache):
    if not any(map(shutil.which, COMPILERS)):
        pytest.skip("There is no C++ compiler.")
    assert why_unavailable() is None


@pytest.fixture(scope="module")
def every_batch_size():
    """The kernels are right for any batch, though some are left to PyTorch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "SMALLEST_BATCH", 1)
        yield
