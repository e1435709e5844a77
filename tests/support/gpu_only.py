"""`pytest -p tests.support.gpu_only` keeps to the tests that need a GPU.

Other files are not even imported, since a GPU host may lack the packages that they need.
"""


def pytest_ignore_collect(collection_path):
    if not collection_path.match("test_*.py"):
        return None
    text = collection_path.read_text()
    return not any(word in text for word in ("cuda.is_available", "needs_gpu", "needs_triton"))


def pytest_collection_modifyitems(items):
    def needs_gpu(item):
        reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        return any("GPU" in reason for reason in reasons)

    items[:] = filter(needs_gpu, items)
