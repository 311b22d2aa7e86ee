import pytest
from support.hosts import host_named
from support.plain import Net


@pytest.fixture
def host(request):
    return host_named(request.param)


@pytest.fixture
def watch(monkeypatch):
    return lambda action: monkeypatch.setattr(Net, 'watch', action)
