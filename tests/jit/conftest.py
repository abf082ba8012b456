import shutil

import pytest

from tests.jit.support import build


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    root = tmp_path_factory.mktemp("built") / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VORTEX_CACHE_DIR", str(root))
        return root, build().relative_to(root)


@pytest.fixture
def library(built_once, cache):
    """The entry for VALUE=7, in a cache that was copied from elsewhere."""
    shutil.copytree(built_once[0], cache)
    return cache / built_once[1]
