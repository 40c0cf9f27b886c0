import pytest

from gingham.compiler.schedule.cpu import attention


@pytest.fixture
def unfused_attention(monkeypatch):
    """A CPU runs attention as its composition, which stores the scores."""
    monkeypatch.setattr(attention, "expand", lambda op, inputs: None)
