"""Real models, which these tests download."""

import pytest
import torch

from megatron.inference.generation import generate_samples
from megatron.inference.loading import StoredModel
from tests.inference.helpers import settings
from tests.support import harness

TEXTS = ["The capital of France is", "def fibonacci(n):", "Once"]
NEW_TOKENS = 16


def _texts(values):
    model = StoredModel.find(settings(values)).load()
    return [sample["text"] for sample in generate_samples(model, TEXTS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensor_size"),
    [
        ("EleutherAI/pythia-14m", 2),
        ("openai-community/gpt2", 2),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
    ],
)
def test_greedy_text_is_that_of_transformers(name, tensor_size):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = []
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        new = output[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(new[new != tokenizer.eos_token_id]))
    values = {"load": name, "maximum_tokens": NEW_TOKENS, "device": "cpu"}
    for size in (1, tensor_size):
        texts = harness.run_ranks(size, _texts, values | {"model_parallel_size": size})
        assert texts == [expected] * size
