import pytest


@pytest.fixture(params=[False, True], ids=["one node", "two nodes"])
def remote(request):
    return request.param
