import pytest


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["reference", "kernel"]
)
def device(request):
    return request.param
