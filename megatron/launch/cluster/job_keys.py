"""The keys by which the hosts of a rendezvous verify that they run the same job."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron.config import LaunchConfig, Settings, build_section
from megatron.config.launch import without_places
from megatron.config.parsing.neox_keys import WITHOUT_EFFECT
from megatron.config.schema import SECTIONS
from megatron.errors import UserError
from megatron.launch.ipc.handshake import new_key

SECRET_VARIABLE = "DEEPY_JOB_SECRET"
_TOKEN_FILE = ".rendezvous"


class JobKeys:
    """Hashes of the command, the config, and a value that only this job has.

    That is the secret, if one is set. Otherwise it is the names of `save` and the training data,
    or, for a host that has other names for them, a token that the first host leaves in `save`.
    """

    def __init__(self, command: str, settings: Settings, trains: bool) -> None:
        values = _resolved(settings)
        script = Path(command).read_bytes().hex() if Path(command).is_absolute() else command
        self._job = [script, without_places(values)]
        save, secret = values.get("save"), os.environ.get(SECRET_VARIABLE)
        data = values.get("train_data_paths") or [values.get("data_path")]
        names = [Path(str(path)).name for path in data] if isinstance(data, list) else None
        self._own = self._key(secret or [save, names])
        has_folder = trains and not secret and save and "://" not in str(save)
        self._token_file = Path(str(save), _TOKEN_FILE) if has_folder else None

    @contextmanager
    def offered(self) -> Iterator[list[str]]:
        """The keys that the first host accepts while it waits for the others."""
        if not self._token_file:
            yield [self._own]
            return
        token = new_key()
        with suppress(OSError):  # the ranks explain a folder that cannot be written
            self._token_file.parent.mkdir(parents=True, exist_ok=True)
            self._token_file.write_text(token)
        try:
            yield [self._own, self._key(token)]
        finally:
            with suppress(OSError):
                self._token_file.unlink()

    def to_try(self) -> Iterator[str]:
        """The keys that other hosts try. The token is read after a refusal, when it must exist."""
        yield self._own
        if self._token_file:
            with suppress(OSError, ValueError):
                yield self._key(self._token_file.read_text())

    def _key(self, own: object) -> str:
        text = json.dumps([self._job, own], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()


def _resolved(settings: Settings) -> dict[str, Any]:
    """The config with defaults filled in, so that two spellings are equal, less launch keys."""
    values = dict(settings.values)
    for section in set(SECTIONS.values()) - {LaunchConfig}:
        with suppress(UserError):  # a checkpoint or a script may still complete it
            values |= build_section(section, settings).model_dump(mode="json")
    may_differ = WITHOUT_EFFECT | (LaunchConfig.model_fields.keys() - {"num_nodes"})
    return {k: v for k, v in values.items() if v is not None and k not in may_differ}
