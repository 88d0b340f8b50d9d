import pytest


@pytest.fixture
def compiled(device, interpreted):
    """A device on which a whole registration is quick."""
    if interpreted:
        pytest.skip("too slow for the interpreter")
    return device
