"""`deepy export` into folders that exist."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatron.checkpoint.huggingface import output_folder
from tests.checkpoint.huggingface.helpers import assert_same_bits, edit_json, stored_tensors
from tests.preprocessing.commands import deepy, names_in, refused, snapshot

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
RECEIPT = Path("out", output_folder.RECEIPT_FILE)


@pytest.fixture
def export(saved):
    return lambda name, rest="out": f"export --input_dir {saved(name)} --output_dir {rest}"


def as_the_first_release_wrote_it():
    RECEIPT.write_text(json.dumps(json.loads(RECEIPT.read_text())["files"]))


def as_a_copy():
    for path in Path("out").iterdir():
        os.utime(path, (1, 1))


@pytest.mark.parametrize("change", [lambda: None, as_the_first_release_wrote_it, as_a_copy])
def test_another_model_replaces_an_export_only_when_told(saved, export, change):
    deepy(export("llama"))
    change()
    Path("out/NOTES.txt").write_text("mine")
    refused(export("mistral"), "out holds .* --overwrite")
    refused(export("llama", "out --precision bf16"), "out holds .* --overwrite")
    deepy(export("llama"))
    deepy(export("mistral", "out --overwrite"))
    assert_same_bits(stored_tensors(Path("out")), stored_tensors(saved("mistral")))
    assert Path("out/NOTES.txt").read_text() == "mine"


def test_a_known_refusal_comes_before_the_weights_are_read(export, monkeypatch):
    deepy(export("llama"))
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    monkeypatch.setattr(output_folder, "scratch_folder", None)
    refused(export("mistral"), "holds an export of other weights")
    refused(export("llama", "mine"), "holds notes.txt")


def test_an_edited_file_is_other_work(export):
    deepy(export("llama"))
    edit_json(Path("out/config.json"), use_cache=False)
    refused(export("llama"), "holds config.json, which no export wrote or which has changed")


def test_the_files_of_another_model_are_neither_deleted_nor_mixed_in(saved, export):
    shutil.copytree(saved("mistral"), "out")
    refused(export("llama", "out --overwrite --no_save_tokenizer"), "holds tokenizer.json.* Remove")
    deepy(export("llama", "out --overwrite"))
    deepy(export("llama", "out --overwrite --no_save_tokenizer"))
    assert not list(Path("out").glob("tokenizer*"))


def test_no_input_is_replaced(export, corpus):
    deepy(export("llama"))
    Path("link").symlink_to("out")
    refused("export --input_dir out --output_dir link --overwrite", "is the input")
    shutil.copytree(
        "out", "linked", copy_function=lambda a, b: Path(b).symlink_to(Path(a).absolute())
    )
    refused("export --input_dir linked --output_dir out --overwrite", "is part of the input")
    shutil.copy(corpus["vocab_file"], "tokenizer.json")
    Path("a.yml").write_text("tokenizer_type: HFTokenizer\nvocab_file: tokenizer.json")
    refused(export("llama", ". --config_file a.yml --overwrite"), "is part of the input")


def test_a_folder_that_exists_stays_the_same_folder(export, monkeypatch):
    Path("out/lost+found").mkdir(parents=True)
    Path("out").chmod(0o700)
    before = Path("out").stat()
    monkeypatch.chdir("out")
    for _ in range(2):
        deepy(export("llama", "."))
    after = Path().stat()
    assert (after.st_ino, after.st_mode) == (before.st_ino, before.st_mode)
    assert {"config.json", "lost+found"} < set(names_in(".")) and names_in("..") == ["out"]


@pytest.mark.slow
def test_a_mount_point(export):
    Path("out").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none out && "$@" && ls out', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user cannot mount a file system")
    command = [sys.executable, Path(__file__).parents[3] / "deepy.py", *export("llama").split()]
    assert "model.safetensors" in subprocess.check_output([*mounted, *command], text=True)


@pytest.mark.parametrize("moved", range(5))
def test_a_stop_among_the_renames_leaves_no_model_and_the_rerun_finishes(export, moved):
    deepy(export("llama"))
    names, calls, replace = set(snapshot("out")), [], output_folder.replace_durably

    def stopping(*paths):
        if len(calls) == moved:
            raise KeyboardInterrupt
        calls.append(replace(*paths))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_folder, "replace_durably", stopping)
        deepy(export("llama"))
    assert not Path("out/config.json").exists()
    Path(".out.0a1b2c3d.partial").mkdir()
    Path(".out.deepy.partial/work").mkdir(parents=True)
    deepy(export("llama"))
    assert set(snapshot("out")) == names and names_in(".") == ["out"]
