import pytest

ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu, id="reference-on-gpu")


@pytest.fixture(params=[pytest.param("cpu", id="reference"), ON_A_GPU])
def device(request):
    """No kernel serves sparse MLA, so the tests' names must not say that one ran."""
    return request.param
