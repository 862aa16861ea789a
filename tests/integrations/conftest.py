import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each Trainer collects garbage as it starts, which would walk all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()
