import os

import pytest


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A sync matters only to a power cut, which no test here makes."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
