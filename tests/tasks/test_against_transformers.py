"""Packed batches on every layout, against `transformers` on padded ones."""

import copy

import pytest
import torch
import torch.nn.functional as F

from megatron.checkpoint import open_checkpoint
from megatron.diagnostics import assembly
from megatron.engines.outputs import padded_outputs, sequence_outputs
from megatron.mpu.sharding import whole
from megatron.mpu.startup import world_size
from megatron.training.starting import build_engine
from tests.checkpoint.huggingface.helpers import VOCAB_SIZE, random_model
from tests.support.harness import run_ranks
from tests.support.probes import assemble, blocks_of, layout
from tests.tasks.helpers import data_keys, examples, planned

PAD = VOCAB_SIZE - 1
PETS = ["cat", "dog", "eel"]
MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0], [1] * 5])
# The pads have the id of a real token.
PADDED = torch.tensor([[0, 0, 7, 0, 0], [9, 0, 0, 0, 0], [0] * 5, [4, 0, 0, 0, 0], [1, 2, 3, 4, 5]])


def _step(values):
    run = planned(values, world_size())
    engine = build_engine(run)
    sequences = run.tokenizer.tokenize_batch([row["text"] for row in examples("single", 8)])
    outputs = sequence_outputs(engine.model, sequences), padded_outputs(engine.model, PADDED, MASK)
    engine.accumulate(next(run.training_batches(engine.model)))
    gradients = blocks_of(engine, lambda shard: shard.values.grad / engine.gradient_scale)
    return gradients, float(engine.update().loss), *outputs


def _steps(configs):
    return [_step(values) for values in configs]


class Reference:
    """A step over all 8 examples, in whatever order, in one padded batch."""

    def __init__(self, family, kind, folder, tokenizer_keys):
        from transformers import AutoModelForSequenceClassification

        language_model = random_model(family)
        language_model.save_pretrained(folder / "model")
        self.values = tokenizer_keys | data_keys(kind, folder)
        self.values |= {"load": str(folder / "model"), "finetune": True, "device": "cpu"}
        self.values |= {"train_batch_size": 8, "train_iters": 1, "compile": False}
        self.values |= {"hidden_dropout": 0, "attention_dropout": 0}
        self.values |= {"optimizer": {"type": "Adam", "params": {"lr": 1e-3}}}
        run = planned(self.values)
        self._tokenizer, ours = run.tokenizer, run.source.tensors(run.config.model)
        self._model = model = AutoModelForSequenceClassification.from_pretrained(
            folder / "model",
            num_labels={"value": 1, "values": 2}.get(kind, 3),
            problem_type=run.config.task.problem_type,
            pad_token_id=PAD,
        ).eval()
        rows = examples(kind, 8)
        batch = self._padded([row["text"] for row in rows])
        if kind == "pairs":
            self._head = lambda states: F.normalize(states, dim=-1)
            self.outputs = self._embed(batch)
            positives = self._embed(self._padded([row["positive"] for row in rows]))
            loss = F.cross_entropy(self.outputs @ positives.T / 0.05, torch.arange(8))
        else:
            self._head = model.score
            model.score.weight.data = ours.read(
                "head.score.weight", whole(model.score.weight.shape)
            )
            encode = {"single": PETS.index, "multi": lambda ls: [float(p in ls) for p in PETS]}
            labels = [encode.get(kind, lambda label: label)(row["label"]) for row in rows]
            result = model(**batch, labels=torch.tensor(labels))
            loss, self.outputs = result.loss, result.logits
        loss.backward()
        self.loss = loss.item()

        # Saved as a model's weights, the gradients come back in our names and layouts.
        holder = copy.deepcopy(language_model)
        for name, parameter in model.base_model.named_parameters():
            holder.base_model.get_parameter(name).data = parameter.grad
        holder.save_pretrained(folder / "gradients")
        stored = open_checkpoint(str(folder / "gradients")).tensors(run.config.model)
        self.gradients = {
            name: model.score.weight.grad if "score" in name else stored.read(name, whole(shape))
            for name, shape in ours.shapes.items()
        }

    def _padded(self, texts):
        rows = list(map(torch.tensor, self._tokenizer.tokenize_batch(texts)))
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        return {"input_ids": tokens, "attention_mask": tokens != PAD}

    def _embed(self, batch):
        states = self._model.base_model(**batch).last_hidden_state
        return self._head(states[torch.arange(len(states)), batch["attention_mask"].sum(1) - 1])

    def check(self, answers):
        gradients = assemble([answer[0] for answer in answers])
        assert gradients.keys() == self.gradients.keys()
        errors = assembly.relative_errors(gradients, self.gradients)
        assert max(errors.values()) < 1e-4, errors
        positions = (MASK.cumsum(1) - 1).clamp(min=0)
        states = self._model.base_model(PADDED, attention_mask=MASK, position_ids=positions)
        by_token = self._head(states.last_hidden_state) * MASK[..., None]
        for _, loss, outputs, padded in answers:
            assert loss == pytest.approx(self.loss, rel=1e-5)
            torch.testing.assert_close(outputs, self.outputs, atol=1e-5, rtol=1e-4)
            torch.testing.assert_close(padded, by_token, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def reference(corpus, tmp_path_factory):
    known, keys = {}, {key: corpus[key] for key in ("tokenizer_type", "vocab_file")}

    def get(*case):
        if case not in known:
            known[case] = Reference(*case, tmp_path_factory.mktemp("reference"), keys)
        return known[case]

    return get


def check(reference, cases, layouts):
    pairs = [(reference(*case), keys) for case in cases for keys in layouts]
    configs = [expected.values | keys for expected, keys in pairs]
    by_rank = run_ranks(layouts[0]["num_gpus"], _steps, configs)
    for (expected, _), answers in zip(pairs, zip(*by_rank, strict=True), strict=True):
        expected.check(answers)


def micro(size):
    return {"train_micro_batch_size_per_gpu": size}


# Tied and untied embeddings, learned and rotary positions, grouped heads and a window.
CASES = [
    ("pythia", "single"),
    ("gpt2", "multi"),
    ("mistral", "value"),
    ("pythia", "values"),
    ("qwen2", "pairs"),
]


def test_one_process(reference):
    layouts = [layout(**micro(8)), layout(**micro(1), checkpoint_activations=True)]
    check(reference, [*CASES, ("mixtral", "single")], layouts)


def test_data_tensor_sequence_pipeline_and_context_ranks(reference):
    layouts = [
        layout(data=2, zero=1, **micro(2)),
        layout(tensor=2, sequence=True, **micro(4)),
        layout(pipe=2, **micro(2)),
        layout(**micro(4), context_parallel_size=2) | {"num_gpus": 2},
    ]
    check(reference, CASES, layouts)


@pytest.mark.slow
def test_the_other_ways_of_two_ranks(reference):
    schedules = ["gpipe", "interleaved", "zero_bubble", "zbv", "dualpipev"]
    layouts = [
        layout(data=2, zero=2, **micro(4)),
        layout(data=2, zero=3, **micro(2)),
        layout(tensor=2, **micro(8)),
        *(layout(pipe=2, pipeline_schedule=name, **micro(2)) for name in schedules),
    ]
    check(reference, [CASES[1], CASES[4]], layouts)


@pytest.mark.slow
def test_several_axes_at_once(reference):
    layouts = [
        layout(data=2, pipe=2, zero=3, **micro(2)),
        layout(tensor=2, pipe=2, sequence=True, **micro(2)),
        layout(tensor=2, sequence=True, context_parallel_size=2, **micro(4)) | {"num_gpus": 4},
        layout(data=2, zero=1, context_parallel_size=2, **micro(2)) | {"num_gpus": 4},
    ]
    check(reference, [CASES[0], CASES[4]], layouts)
