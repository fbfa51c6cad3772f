import pytest

from hyperinit.core.random import kernel


@pytest.fixture(params=[*kernel.VARIANTS, None], ids=lambda name: name or "numpy")
def variant(request, monkeypatch):
    """Each kernel that this machine runs, the NumPy reference included."""
    monkeypatch.setattr(kernel, "variant", request.param)
    return request.param
