import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from megatron.data.files.token_file import TokenFile
from tests.support.harness import column, read_metrics


def test_a_blend_is_trained_cooled_down_and_evaluated(follow, tmp_path):
    follow("guides/pretrain.md", HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="1")
    prose, held_out = (TokenFile(f"data/{name}_text_document") for name in ("prose", "valid"))
    assert (len(prose), len(held_out)) == (len(topics) - 5, 5)

    main = read_metrics("runs/config/logs")
    branch = read_metrics("runs/config/logs-cooldown-40-50")
    assert (column(branch, "step")[-1], column(branch, "lr")[-1]) == (50, 0)
    at_the_branch = column([line for line in main if line["step"] <= 40], "valid_loss")[-1]
    losses = [column(metrics, "valid_loss")[-1] for metrics in (main, branch)]
    assert losses[0] < losses[1] < at_the_branch < 0.8 * math.log(1024)

    [results] = Path().glob("eval_results_*.json")
    score = json.loads(results.read_text())["results"]["held_out"]["bits_per_byte,none"]
    assert score == pytest.approx(column(main, "valid_bits_per_byte")[-1], rel=0.02)
