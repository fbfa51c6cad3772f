import pytest

from tests import toy


@pytest.fixture
def _toy(monkeypatch):
    def set_recipe(self, info, recipe):
        info.tensor.recipe = recipe

    toy.register(monkeypatch)
    monkeypatch.setattr(toy.ToyBackend, "_set_recipe", set_recipe)
