"""Nothing that is read can run code. The pickles of GPT-NeoX and Transformers have their own tests,
in `neox/test_faults.py` and `huggingface/test_import.py`."""

import json
from pathlib import Path

import numpy as np
import pytest

from megatron.checkpoint import Manifest, open_checkpoint
from megatron.checkpoint.native.format import FileRecord
from megatron.checkpoint.neox.metadata import stored_settings
from megatron.config import read_files
from megatron.data.cache import ArrayCache
from megatron.errors import UserError
from tests.support.checkpoints import attempts, named
from tests.support.harness import run_ranks

PLANTED = "planted.Optimizer"


def rewrite(folder, **changes):
    """As one who knows the format would: with a checksum that matches."""
    manifest = Manifest.read(folder)
    (folder / "manifest.json").write_bytes(manifest.model_copy(update=changes).encode())


def test_a_class_that_only_a_checkpoint_names_is_never_imported(finished, tmp_path, monkeypatch):
    values, root = finished
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    folder, keys = root / "global_step6", {"optimizer": {"type": PLANTED}}
    manifest = Manifest.read(folder)
    rewrite(
        folder,
        settings=manifest.settings | keys,
        lineage=manifest.lineage.model_copy(update={"inherited": keys}),
        progress=manifest.progress.model_copy(update={"optimizer": PLANTED}),
    )
    model_keys = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
    values = {key: value for key, value in values.items() if key not in model_keys}
    tuned = named(values, tmp_path, "tuned") | {"load": str(root), "finetune": True}
    (resumed, finetuned), _ = run_ranks(2, attempts, values, tuned)
    assert f"has the state of {PLANTED}" in resumed and "global_step6" in finetuned
    assert "error" not in finetuned and not (tmp_path / "ran").exists()
    run_ranks(
        2, attempts, tuned | keys | {"save": None, "log_dir": None}
    )  # the user's own config may
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../latest", "/etc/hostname", "tokenizer/../../latest"])
def test_a_manifest_names_no_file_outside_its_folder(finished, name):
    _, root = finished
    rewrite(root / "global_step6", files={name: FileRecord(size=0, checksum="")})
    with pytest.raises(UserError, match="this deepy cannot read files"):
        open_checkpoint(str(root))


def test_yaml_tags_make_no_objects_in_a_config_or_in_a_checkpoints_copy(tmp_path):
    (tmp_path / "configs").mkdir()
    path = tmp_path / "configs/a.yml"
    path.write_text(f"seed: !!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'ran'))}]")
    with pytest.raises(UserError, match=r"a\.yml"):
        read_files([path])
    assert stored_settings(tmp_path) == {}
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_the_index_cache_is_rebuilt_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    def get():
        return ArrayCache(tmp_path).get("order", 0, lambda: {"doc": np.arange(3)})["doc"].tolist()

    get()
    [path] = tmp_path.glob("*.npy")
    np.save(path, np.array([MakesFolder()], dtype=object))
    assert get() == [0, 1, 2]
    assert not (tmp_path / "ran").exists()
