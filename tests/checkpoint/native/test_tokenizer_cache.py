"""The local copy of the tokenizer of a checkpoint that lies at a URL."""

from pathlib import Path

import fsspec

from megatron.commands import checkpoints


def test_a_cached_file_is_replaced_only_if_it_is_wrong(tmp_path, monkeypatch):
    """On NFS, a replaced file goes stale for the hosts that have it open."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}"
    released = Path(__file__).parents[1] / "format3/save"
    fsspec.filesystem("memory").put(str(released), url, recursive=True)
    checkpoints.main(["verify", url])
    [folder] = tmp_path.glob("deepy/tokenizers/*")
    right, wrong = sorted(folder.iterdir())
    content = wrong.read_bytes()
    wrong.write_bytes(b"{")
    (held := tmp_path / "held").hardlink_to(right)
    checkpoints.main(["verify", url])
    assert right.samefile(held)
    assert wrong.read_bytes() == content
