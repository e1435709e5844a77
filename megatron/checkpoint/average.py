"""The mean of several checkpoints' weights, computed a tensor at a time."""

import uuid
from collections.abc import Iterator, Sequence

import torch

from megatron.checkpoint.base import is_weight
from megatron.checkpoint.compatibility import (
    check_same_model,
    config_with,
    describe_differences,
)
from megatron.checkpoint.contents import TokenizerFiles, write_description, write_shard
from megatron.checkpoint.format import Lineage, step_name
from megatron.checkpoint.reader import NativeCheckpoint
from megatron.checkpoint.save_folder import save_folder
from megatron.checkpoint.snapshot import HostBlock
from megatron.checkpoint.state import OwnedBlock
from megatron.checkpoint.vocabulary import tokenizer_for
from megatron.config import LoraConfig, ModelConfig, Settings
from megatron.config.task import head_defaults
from megatron.errors import UserError
from megatron.locations import Location, names_in
from megatron.mpu.sharding import whole
from megatron.tokenizer import build_tokenizer

BYTES_IN_A_FILE = 2**29


def average(checkpoints: Sequence[NativeCheckpoint], output: Location) -> Location:
    """Write a run's folder with one step, which has the last one's config and no optimizer."""
    if any(not name.startswith(".") for name in names_in(output)):
        raise UserError(f"--output: {output} is not empty. Name a new folder.")
    last = checkpoints[-1]
    config = config_with(Settings(), last)
    tokenizer = build_tokenizer(config.tokenizer)
    for other in checkpoints[:-1]:
        try:
            check_same_model(config, other, tokenizer.vocab_size, weights_only=False)
            tokenizer_for(config, other)
        except UserError as error:
            raise UserError(f"cannot average with the config of {last.location}: {error}") from None
        heads = [head_defaults({}, each.settings) for each in (last, other)]
        sizes = [{"vocab_size": each.vocab_size} for each in (last, other)]
        if differences := describe_differences(heads[0] | sizes[0], heads[1] | sizes[1]):
            raise UserError(
                f"{last.location} holds another model than {other.location}: "
                f"{'; '.join(differences)}. Name checkpoints of one model."
            )
    changes = {
        "lineage": Lineage(
            run_id=uuid.uuid4().hex,
            inherited=last.inherited(config.model),
            generation=dict(last.generation),
        ),
        # Adapters are merged first: the mean of products is not the product of means.
        "settings": {k: v for k, v in last.settings.items() if k not in LoraConfig.model_fields},
        "probe_loss": None,
    }
    manifest = last.manifest.without_optimizer().model_copy(update=changes)
    folder, name = save_folder(output), step_name(manifest.step)
    try:
        folder.begin(name)
        files = enumerate(_means_by_file(checkpoints, config.model))
        shards = [write_shard(folder.draft(name), number, blocks) for number, blocks in files]
        write_description(folder.draft(name), manifest, shards, TokenizerFiles.of(tokenizer))
        folder.commit(name)
    except OSError as error:
        raise UserError(f"--output: cannot write {output}: {error.strerror or error}") from None
    finally:
        folder.discard(name)
    return output / name


def _means_by_file(
    checkpoints: Sequence[NativeCheckpoint], model: ModelConfig
) -> Iterator[list[HostBlock]]:
    sources = [checkpoint.tensors(model) for checkpoint in checkpoints]
    blocks: list[HostBlock] = []
    for name, shape in sources[-1].shapes.items():
        if not is_weight(name):
            continue
        if sum(block.entry.size for block in blocks) > BYTES_IN_A_FILE:
            yield blocks
            blocks.clear()
        total = torch.zeros(shape, dtype=torch.float64)
        for source in sources:
            total += source.read(name, whole(shape))
        mean = total.div_(len(sources)).float()
        blocks.append(HostBlock.like(OwnedBlock(name, shape, [0] * len(shape), mean), [mean]))
    yield blocks
