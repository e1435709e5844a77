import re


def test_the_exported_model_has_a_lower_loss_on_unseen_text(follow):
    output = follow("guides/huggingface.md").of("AutoModelForCausalLM")
    before, after = map(float, re.findall(r": loss ([\d.]+)", output))
    assert after < 0.8 * before
