import pytest

from tests.mesh.kit import cluster


@pytest.fixture
async def start():
    """``await start(name, *configurers)`` runs a host until the test ends."""
    async with cluster() as start:
        yield start
