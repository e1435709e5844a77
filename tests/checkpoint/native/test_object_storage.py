"""Saving to and loading from S3: moto's server, in a process of its own on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import uuid

import fsspec
import pytest

from megatron.checkpoint.native import lock, run_store
from megatron.checkpoint.native.format import step_folders
from megatron.commands import checkpoints
from megatron.config import CheckpointConfig, build_section
from megatron.errors import UserError
from megatron.storage import paths
from megatron.storage.credentials import holds_credential
from megatron.storage.paths import locate, names_in
from tests.support.checkpoints import (
    AWKWARD,
    assert_bit_equal,
    attempt,
    attempts,
    named,
    plan,
    settings_of,
    stored,
)
from tests.support.harness import run_ranks

SECRET = "dummy-secret-key"
_SERVE = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        }.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", _SERVE], **pipes) as server:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{int(server.stdout.readline())}")
            fsspec.filesystem("s3").mkdir("bucket")
            yield "s3://bucket"
            server.kill()
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def url(bucket):
    return f"{bucket}/{uuid.uuid4().hex}/{AWKWARD}"


def _train_until_killed(values):
    """Between the shards of step 4 and its manifest."""
    write = run_store.write_description

    def fatal(folder, manifest, *others):
        if manifest.step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        write(folder, manifest, *others)

    run_store.write_description = fatal
    attempt(values)


def test_a_run_in_a_bucket_outlives_a_kill_and_damage(unbroken, tmp_path, url, capsys):
    values = named(unbroken, tmp_path, "run") | {"save": url, "keep_last_n_checkpoints": 2}
    root = locate(url)
    with pytest.raises((ChildProcessError, AssertionError)):
        run_ranks(2, _train_until_killed, values)
    assert "global_step4" in names_in(root) and [*step_folders(root)] == [2]
    said, _ = run_ranks(2, attempt, values)
    assert f"resuming from {url}/global_step2" in said and "warning" not in said
    assert names_in(root) == {"global_step4", "global_step6", "latest"}

    shard = root / "global_step6/rank00001.safetensors"
    harmed = shard.read_bytes()[:-4] + b"harm"
    shard.write_bytes(harmed)
    said, _ = run_ranks(2, attempt, values)
    assert f"warning: {shard} is corrupt" in said
    [aside] = names_in(root) - {"global_step4", "global_step6", "latest"}
    assert (root / aside / shard.name).read_bytes() == harmed
    assert_bit_equal(stored(url), stored(unbroken["save"]))
    checkpoints.main(["verify", url])
    assert capsys.readouterr().out.count("intact") == 2
    assert SECRET.encode() not in (root / "global_step6/manifest.json").read_bytes()


@pytest.mark.slow
def test_a_run_that_lost_its_disk_goes_on_from_s3_path(unbroken, tmp_path, url):
    values = unbroken | {"s3_path": url, "load": url, "milestone_factor": 4}
    first = named(values, tmp_path, "first") | {"exit_interval": 2}
    second = named(values, tmp_path, "second") | {"tokenizer_type": None, "vocab_file": None}
    refused = named(unbroken, tmp_path, "refused") | {"s3_path": "s3://no-such-bucket/run"}
    said, _ = run_ranks(2, attempts, first, second, refused)
    assert "starting from scratch" in said[0] and "uploaded global_step2 to s3_path" in said[0]
    assert f"resuming from {url}/global_step2" in said[1]
    assert names_in(locate(url) / "milestones") == {"global_step4", "latest"}
    assert "warning: global_step6 was not uploaded to s3_path" in said[2]
    for location in (url, second["save"], refused["save"]):
        assert_bit_equal(stored(location), stored(unbroken["save"]))


def test_a_bucket_has_a_lock_too(url, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    first = lock.FolderLock(locate(url))
    with pytest.raises(UserError, match="another job"):
        lock.FolderLock(locate(url))
    first.release()
    assert names_in(locate(url)) == set()


def test_files_larger_than_a_request(url, monkeypatch):
    monkeypatch.setattr(paths, "_BYTES_IN_A_REQUEST", 1000)
    content, path, target = os.urandom(3500), locate(url) / "file", bytearray(3400)
    paths.write_durably(path, [content[:1], memoryview(content[1:])])
    paths.read_into(path, 100, memoryview(target))
    assert target == content[100:]
    with pytest.raises(EOFError):
        paths.read_into(path, 101, memoryview(target))


def _plan_without_a_server(values):
    fsspec.get_filesystem_class("s3").retries = 1
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        os.environ["AWS_ENDPOINT_URL"] = f"http://u:{SECRET}@127.0.0.1:{unserved.getsockname()[1]}"
        plan(values)


def test_a_store_that_does_not_answer_is_not_taken_for_an_empty_one(small, url):
    with pytest.raises(UserError, match=f"cannot use {re.escape(url)}") as caught:
        run_ranks(1, _plan_without_a_server, small | {"save": url})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["s3://key:x/hidden@b/run", "https://hidden@host/run", "abfs://b/run?sv=1&sig=hidden"]
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(text):
    for key in ("save", "load", "s3_path"):
        with pytest.raises(UserError, match=f"{key}: a URL must not hold") as caught:
            build_section(CheckpointConfig, settings_of({"save": "run", key: text}))
        assert "hidden" not in str(caught.value)
    with pytest.raises(UserError, match=r"^a URL must not hold"):
        checkpoints.main(["list", text])


def test_names_that_only_look_like_credentials_pass():
    for text in ("abfs://container@account/run", "s3://b/12:30/me@home", "a:b@c?d=e"):
        assert not holds_credential(text)
