from tests.checkpoint.huggingface.conftest import saved

__all__ = ["saved"]
