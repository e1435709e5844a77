"""A fixture for tests that import plugins into the test process."""

import sys

import pytest

from megatron.config import plugins
from megatron.config.registry import registries


@pytest.fixture
def forgetting_plugins(tmp_path, monkeypatch):
    """A scratch folder, whose plugins this process forgets after the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_imported", dict(plugins._imported))
    yield
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if str(tmp_path) in f"{attributes.get('__file__')} {attributes.get('__spec__')}":
            del sys.modules[name]
    for registry in registries().values():
        for name, spec in list(registry.items()):
            if spec.__module__ not in sys.modules:
                del registry[name]
