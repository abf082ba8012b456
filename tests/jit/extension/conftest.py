import pytest

import vortex_kernels as vk
from tests.jit.extension import sources
from tests.jit.extension.support import headers_of


def built(lean):
    cpp = [sources.HELPERS, sources.CPP]
    module = vk.load_inline("both", cpp, sources.CUDA, functions=sources.FUNCTIONS, lean=lean)
    assert headers_of(module) == ("lean" if lean else "torch")
    return module


@pytest.fixture(scope="session")
def lean(session_cache):
    return built(True)


@pytest.fixture(scope="session")
def real(session_cache):
    return built(False)
