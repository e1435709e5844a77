"""Settings of the tokenizer and the training data, and the base class of data sources."""

import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from megatron.config.registry import Spec, register
from megatron.config.section import DataPath, LocalPath, Section, require

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import ArrayLike

TokenizerType = Literal[
    "GPT2BPETokenizer",
    "HFTokenizer",
    "HFGPT2Tokenizer",
    "SPMTokenizer",
    "CharLevelTokenizer",
    "TiktokenTokenizer",
]
PackImpl = Literal["packed", "pack_until_overflow", "unpacked", "best_fit"]
SampleOrder = Literal["whole_epochs", "neox"]
SplitName = Literal["train", "valid", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "valid", "test")


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType = "GPT2BPETokenizer"
    """The kind of tokenizer. It decides which library reads `vocab_file`."""
    vocab_file: LocalPath | None = None
    """The tokenizer's file, a Hugging Face folder or Hub name, or the name of a tiktoken
    encoding, depending on `tokenizer_type`."""
    merge_file: LocalPath | None = None
    """The `merges.txt` that goes with the `vocab.json` of a `GPT2BPETokenizer`."""

    def inside(self, folder: Path) -> "TokenizerConfig":
        """Resolve a config that `Tokenizer.save` returned against the folder it was saved in."""
        files = {"vocab_file": self.vocab_file, "merge_file": self.merge_file}
        return self.model_copy(
            update={key: str(folder.absolute() / name) for key, name in files.items() if name}
        )


class SampleRequest(NamedTuple):
    """The sample that a `DataSource` is asked for."""

    split: SplitName
    number: int
    """The sample's index in its split, from 0. It is the same on every layout."""
    rng: "Generator"
    """Seeded from the run's `seed`, `split` and `number`."""
    seq_length: int
    vocab_size: int
    """The model's vocabulary size, with its padding."""
    tokenizer: Any
    """The run's `megatron.tokenizer.Tokenizer`."""


class Sample(NamedTuple):
    """One training sequence. The model predicts each token from those before it."""

    tokens: "ArrayLike"
    """`seq_length + 1` token ids."""
    loss_mask: "ArrayLike | None" = None
    """Whether each token's prediction counts in the loss. By default all count."""


class DataSource(Spec):
    """The base class of data sources. A subclass declares its keys and implements `sample`."""

    kind = "data source"
    checked_features = frozenset()
    registry: ClassVar[dict[str, type[Spec]]] = {}
    splits: ClassVar[tuple[SplitName, ...]] = SPLITS
    """The splits that `sample` can provide."""
    gives: ClassVar[str] = "tokens"
    """The kind of sample, which must be the kind that the task trains on."""
    run_data: ClassVar[str] = "megatron.training.run_data.GeneratedData"
    """The `RunData` class that plans and reads the source. The default one calls `sample`."""

    def sample(self, request: SampleRequest) -> Sample:
        """Make one sample, as a pure function of the source's keys and the request.

        Draw random numbers from `request.rng` only. Calls come in any order, from a background
        thread, and several ranks can ask for the same sample.
        """
        raise NotImplementedError("a data source must implement sample(request)")


@register("token_files")
class TokenFiles(DataSource):
    """The token files in `data_path` or `train_data_paths`."""

    run_data = "megatron.training.run_data.TokenData"


@register("example_files")
class ExampleFiles(DataSource):
    """The JSON Lines or Parquet files in `train_data_paths`."""

    gives = "examples"
    run_data = "megatron.training.example_data.ExampleData"


@register("synthetic")
class Synthetic(DataSource):
    """Random ids with Zipf's frequencies, so that the loss can fall without a corpus."""

    def sample(self, request: SampleRequest) -> Sample:
        draws = request.vocab_size ** request.rng.random(request.seq_length + 1)
        return Sample(draws.astype("int64") - 1)


def _check_labels(split: SplitName, paths: list[str] | None, labels: list[str] | None) -> None:
    require(
        not labels or len(labels) == len(paths or ()),
        f"{split}_label_data_paths has {len(labels or ())} entries but {split}_data_paths has "
        f"{len(paths or ())}; give one label file for each token file",
    )


class DataPhase(Section):
    """A change to the data from one step on. Keys that it leaves out keep their values."""

    step: PositiveInt
    """The first step that trains with the change. Steps count from 1."""
    train_data_paths: Annotated[list[DataPath], Field(min_length=1)] | None = None
    """The token files of a new blend. A file that the run has already read continues where it
    stopped. If one of them is the run's `data_path`, only its training part is read."""
    train_label_data_paths: list[DataPath] | None = None
    """A label file for each of this phase's `train_data_paths`."""
    train_data_weights: list[NonNegativeFloat] | None = None
    """The relative shares of the new blend, which are equal by default. Without
    `train_data_paths`, they are new shares for the current files. A file of weight 0 is unused."""
    train_batch_size: PositiveInt | None = None
    """The new number of samples in a step, over all ranks. The learning rate does not change with
    it. The micro-batch becomes the largest one that divides a rank's batch and has no more tokens
    than the configured one."""
    seq_length: PositiveInt | None = None
    """The new number of tokens in a sample, up to `max_position_embeddings`. A resumed run may
    raise that limit if it sets `seq_length` and its positions are not learned."""
    skip_steps: NonNegativeInt = 0
    """Skip the batches of this many steps. With `step: 100` and `skip_steps: 20`, step 100 trains
    on the batch that step 120 would have had. Steps keep their numbers, and skipped samples count
    as read."""

    @property
    def only_skips(self) -> bool:
        return self.model_dump(exclude_none=True).keys() == {"step", "skip_steps"}

    @model_validator(mode="after")
    def _check(self) -> "DataPhase":
        require(
            self.skip_steps or not self.only_skips,
            f"the phase at step {self.step} changes nothing; give it train_data_paths, "
            "train_data_weights, train_batch_size, seq_length or skip_steps",
        )
        _check_labels("train", self.train_data_paths, self.train_label_data_paths)
        weights = self.train_data_weights
        require(weights is None or sum(weights) > 0, "its train_data_weights are all 0")
        return self


class DataConfig(Section):
    """Data"""

    data_source: SerializeAsAny[DataSource] | None = None
    """Where samples come from: `token_files`, `example_files`, `synthetic`, or a plugin's source,
    written as `NAME` or `{type: NAME, key: value}`. By default a language model reads token files,
    and the other tasks read example files. A generated source is endless, so it needs `train_iters`
    or `train_tokens`; a resume compares only its keys and its first four samples."""
    data_path: DataPath | None = None
    """One corpus, which `split` divides into training, validation and test sets. It is the prefix
    of a `.bin`/`.idx` pair, a datatrove `.ds` file, or a folder or glob of those, on a disk or at
    a URL such as `s3://bucket/web`."""
    split: str = "969, 30, 1"
    """The relative shares of the documents of `data_path` for training, validation and test, taken
    in that order from the start of the corpus. A share of 0 means that there is no such set."""
    train_data_paths: list[DataPath] | None = None
    """The corpora to blend for training, each written like `data_path`. Use this key or
    `data_path`, not both. Tasks that train on examples list their example files here."""
    valid_data_paths: list[DataPath] | None = None
    """The corpora to blend for validation, when `train_data_paths` is used."""
    valid_data_names: list[Annotated[str, Field(pattern=r"^[\w.+/-]+$")]] | None = None
    """A name for each of `valid_data_paths`. Each named corpus is also scored alone and logged as
    `valid_loss/NAME`, on as many tokens as the whole set has, or once through if it is smaller."""
    test_data_paths: list[DataPath] | None = None
    """The corpora to blend for the test at the end of the run, when `train_data_paths` is used."""
    train_label_data_paths: list[DataPath] | None = None
    """A label file for each of `train_data_paths`. A token whose label is negative does not count
    in the loss."""
    valid_label_data_paths: list[DataPath] | None = None
    """A label file for each of `valid_data_paths`."""
    test_label_data_paths: list[DataPath] | None = None
    """A label file for each of `test_data_paths`."""
    instruction_tuning: bool = False
    """Use the label file that preprocessing wrote beside each token file. This also changes the
    defaults to `pack_impl: best_fit` and `document_masking: true`."""
    train_data_weights: list[NonNegativeFloat] | None = None
    """The relative share of the training samples that each of `train_data_paths` gives. By default
    the shares are equal. Under `best_fit` or `train_epochs` they follow the files' sizes."""
    valid_data_weights: list[NonNegativeFloat] | None = None
    """The relative share of each of `valid_data_paths`, equal by default. A named corpus of weight
    0 is still scored alone, but is left out of `valid_loss`."""
    test_data_weights: list[NonNegativeFloat] | None = None
    """The relative share of each of `test_data_paths`, equal by default."""
    weight_by_num_documents: bool = False
    """Replace the weights by GPT-NeoX's formula p^alpha x (1 - p), where p is a corpus's share of
    all documents. The result is not proportional to size, so check the table printed at start."""
    weighted_sampler_alpha: float = 1.0
    """The exponent alpha in the formula of `weight_by_num_documents`."""
    data_phases: list[DataPhase] | None = None
    """Changes to the data during the run, in rising order of `step`. A phase can change the blend,
    the batch size or the sequence length, or skip batches. Under `train_epochs` it can only skip
    or change the batch size."""
    sample_order: SampleOrder | None = None
    """`whole_epochs` reads every document of a file before any repeats, and is the default for a
    new run. `neox` is GPT-NeoX's order, which shuffles all planned epochs together, and is the
    default when resuming a GPT-NeoX checkpoint. A run cannot change its order."""
    pack_impl: PackImpl = "packed"
    """How documents become samples. `packed` cuts samples from one stream of shuffled documents.
    The others pad: `unpacked` has one document in a sample, `pack_until_overflow` adds documents
    until the next would not fit, and `best_fit` chooses them by length to leave little padding."""
    allow_chopped: bool = True
    """If true, a document that is too long for a sample is cut short. If false, it is skipped.
    `pack_impl: packed` ignores this key."""
    eod_mask_loss: bool = False
    """Leave the token that follows each end-of-document token out of the loss."""
    document_masking: bool = False
    """Restart attention and position ids at each document of a sample. The file's index defines
    the documents, so an end-of-document token inside a document does not start a new one."""
    use_shared_fs: bool = True
    """Accepted for GPT-NeoX's configs, and has no effect. Each file system that lacks the cached
    sample order gets its own copy."""
    data_cache_path: LocalPath | None = None
    """The folder for cached sample orders, checksums and indexes. The default is `index_cache`
    beside the token files, or `~/.cache/deepy/index_cache` if they are in an object store or their
    folder is read-only. With a shared folder, one host does this work for all."""
    object_cache_path: LocalPath | None = None
    """The folder for tokens fetched from an object store, by default `~/.cache/deepy/objects`.
    Put it on each host's own disk."""
    object_cache_gib: PositiveFloat = 16
    """The largest size of `object_cache_path`, in GiB. The cache also never takes more than half
    of the disk's free space. The corpus may be any number of times larger."""

    @property
    def names_data(self) -> bool:
        return bool(self.data_source or self.data_path or self.train_data_paths)

    def paths(self, split: SplitName) -> list[str]:
        return getattr(self, f"{split}_data_paths") or []

    def label_paths(self, split: SplitName) -> list[str]:
        return getattr(self, f"{split}_label_data_paths") or []

    def weights(self, split: SplitName) -> list[float]:
        return getattr(self, f"{split}_data_weights") or []

    @property
    def split_shares(self) -> list[float]:
        """The three shares of `split`, which sum to 1."""
        try:
            parts = [float(part) for part in re.split("[,/]", self.split)]
        except ValueError:
            parts = []
        require(
            1 <= len(parts) <= 3 and min(parts) >= 0 and 0 < sum(parts) < float("inf"),
            f'split is "{self.split}"; write up to three shares, such as "969,30,1"',
        )
        return [part / sum(parts) for part in [*parts, 0.0, 0.0][:3]]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_examples_apart(cls, values: Any, build: Callable[[Any], "DataConfig"]) -> Any:
        data = build(values)
        if not data.instruction_tuning:
            return data
        defaults = {"pack_impl": "best_fit", "document_masking": True}
        unset = defaults.keys() - data.model_fields_set
        return build(data.model_dump(exclude_unset=True) | {key: defaults[key] for key in unset})

    @model_validator(mode="after")
    def _check(self) -> "DataConfig":
        require(self.split_shares[0] > 0, "split leaves no documents for training")
        for before, after in pairwise(self.data_phases or ()):
            require(
                before.step < after.step,
                f"data_phases has step {after.step} after step {before.step}; "
                "list one phase for a step, in rising order",
            )
        names = self.valid_data_names or []
        require(
            not names or len(names) == len(set(names)) == len(self.paths("valid")),
            "valid_data_names needs one name for each of valid_data_paths, and no name twice",
        )
        for split in SPLITS:
            paths, weights = self.paths(split), self.weights(split)
            require(
                not (paths and self.data_path),
                f"data_path and {split}_data_paths exclude each other; remove one",
            )
            require(
                not paths or self.train_data_paths, f"{split}_data_paths needs train_data_paths"
            )
            require(
                len(weights) in (0, len(paths)),
                f"{split}_data_weights has {len(weights)} entries "
                f"but {split}_data_paths has {len(paths)}",
            )
            require(not weights or sum(weights) > 0, f"{split}_data_weights are all 0")
            _check_labels(split, paths, self.label_paths(split))
        for phase in self.data_phases or ():
            is_labelled = self.instruction_tuning or phase.train_label_data_paths
            require(
                is_labelled or not (phase.train_data_paths and self.train_label_data_paths),
                f"the entry of data_phases at step {phase.step} needs train_label_data_paths, as "
                "the run has them; a token file as its own labels scores every token",
            )
        return self
