"""LoRA for classification, embeddings and instruction tuning."""

import pytest
import torch
import torch.nn.functional as F

from megatron.config import Settings
from megatron.diagnostics import assembly
from megatron.model.lora import sites
from megatron.mpu.startup import world_size
from megatron.training.run import plan_run
from megatron.training.starting import build_engine
from tests.checkpoint.huggingface.helpers import relative_error, train_each
from tests.checkpoint.huggingface.test_export import exported
from tests.checkpoint.huggingface.test_heads import our_outputs, tuning
from tests.model.lora.test_peft import assert_same_gradients, with_adapter
from tests.support.harness import run_ranks
from tests.support.probes import assemble, layout, start
from tests.tasks.helpers import examples
from tests.training.test_instruction_tuning import case  # noqa: F401

LAYOUTS = [layout(data=2, zero=3), layout(tensor=2, sequence=True), layout(pipe=2)]
ON_DEEPSPEED = [layout(data=2, zero=stage, engine="deepspeed") for stage in (2, 3)]


def _train_then_differentiate(first, others):
    train_each([first])
    results = []
    for values in others:
        run = plan_run(Settings().updated(values, "the test"), world_size())
        engine = build_engine(run)
        engine.accumulate(next(run.training_batches(engine.model)))
        blocks = assembly.held_blocks(engine.model.trained_shards, lambda shard: shard.values.grad)
        results.append((blocks, float(engine.update().loss)))
    return results


@pytest.mark.parametrize(
    ("name", "kind", "layouts"),
    [
        ("pythia", "single", LAYOUTS),
        ("llama", "pairs", LAYOUTS),
        pytest.param("qwen3", "single", ON_DEEPSPEED, marks=pytest.mark.slow),
        pytest.param("llama", "pairs", ON_DEEPSPEED, marks=pytest.mark.slow),
    ],
)
def test_outputs_loss_and_gradients_equal_peft(saved, tmp_path, name, kind, layouts):
    import transformers

    values = tuning(tmp_path, kind, load=str(saved(name)), lora_rank=4)
    values |= {"train_micro_batch_size_per_gpu": 2}
    again = values | {"load": str(tmp_path), "save": None}
    by_rank = run_ranks(
        2, _train_then_differentiate, values | layout(data=2), [again | keys for keys in layouts]
    )

    adapter = exported(tmp_path, tmp_path / "adapter", lora="adapter")
    config = transformers.AutoConfig.from_pretrained(adapter / "base_config.json")
    auto_class = "AutoModel" if kind == "pairs" else "AutoModelForSequenceClassification"
    base = getattr(transformers, auto_class).from_pretrained(saved(name), config=config)
    model = with_adapter(base, adapter, is_trainable=True)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(adapter), examples(kind, 8)

    def outputs(key):
        texts = [row[key] for row in rows]
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        if kind != "pairs":
            return model(**batch).logits
        last = batch["attention_mask"].sum(1) - 1
        return F.normalize(model(**batch).last_hidden_state[range(8), last])

    theirs = outputs("text")
    assert relative_error(our_outputs(tmp_path), theirs.detach()) < 1e-5
    if kind == "pairs":
        loss = F.cross_entropy(theirs @ outputs("positive").T / 0.05, torch.arange(8))
    else:
        labels = [config.label2id[row["label"]] for row in rows]
        loss = F.cross_entropy(theirs, torch.tensor(labels))
    loss.backward()
    for answers in zip(*by_rank, strict=True):
        assert answers[0][1] == pytest.approx(loss.item(), rel=1e-4)
        gradients = assemble([blocks for blocks, _ in answers])
        assert ("head.score.weight" in gradients) == (kind != "pairs")
        assert_same_gradients(gradients, model, tmp_path, tmp_path)


def _first_step(values):
    engine, [batch] = start(values)
    engine.accumulate(batch)
    factors = {s.name: (s.values.clone(), s.values.grad) for s in engine.model.trained_shards}
    return factors, float(engine.update().loss)


def test_instruction_tuning_follows_the_gradients_of_transformers(case):  # noqa: F811
    values, gradients, expected_loss = case
    values = values | {"lora_rank": 4, "lora_alpha": 12}
    [(factors, loss)] = run_ranks(1, _first_step, values)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    config = plan_run(Settings().updated(values, "the test"), 1).config
    adapted = list(sites(config.lora, config.model))
    assert len(factors) == 2 * len(adapted) == 16
    for site in adapted:
        (a, _), (_, gradient_of_b) = map(factors.get, site.factors)
        assert 0.9 < a.abs().max() * a.shape[1] ** 0.5 <= 1  # as peft draws it
        assert relative_error(gradient_of_b, 3 * gradients[site.weight] @ a.T) < 1e-4
