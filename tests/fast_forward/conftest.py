import pytest

from testbed.simulation import readiness


@pytest.fixture
def nothing_is_cheap(monkeypatch):
    """Small runs then get the default treatment of large ones: fluid, with an audit."""
    monkeypatch.setattr(readiness, "CHEAP_PACKET_HOPS", 0)
