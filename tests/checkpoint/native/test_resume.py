"""A resumed run is the unbroken one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from megatron.errors import UserError
from megatron.model import Transformer
from megatron.mpu import Mesh
from megatron.tokenizer import train_byte_level_bpe
from tests.support.checkpoints import assert_bit_equal, attempts, named, plan, repeatable, stored
from tests.support.harness import column, read_metrics, run_ranks, train
from tests.support.probes import LLAMA, layout

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


@pytest.mark.parametrize(
    "keys",
    [
        layout(log_interval=2, optimizer={"type": "Lion", "params": {"lr": 1e-3}}),
        layout(2, 2, zero=1, checkpoint_activations=True),
        layout(
            2, zero=3, precision="fp16", fp16={"initial_scale_power": 20, "loss_scale_window": 3}
        ),
        pytest.param(
            layout(2, 2, 2, zero=2, sequence=True, precision="bf16", compile=True),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bit_for_bit_on_the_same_layout(tiny, tmp_path, keys):
    values, ranks = tiny | DROPOUT | keys, keys["num_gpus"]
    unbroken, broken = named(values, tmp_path, "unbroken"), named(values, tmp_path, "broken")
    expected = train(unbroken, ranks)
    assert train(broken | {"exit_interval": 7}, ranks)[-1]["step"] <= 7
    assert repeatable(train(broken, ranks)) == repeatable(expected)
    assert_bit_equal(stored(broken["save"]), stored(unbroken["save"]))


def test_on_other_layouts_with_the_batch_kept(tiny, tmp_path):
    # As in GPT-NeoX's configs, only the micro-batch is given: 2 x 2 x 2 data ranks make 8.
    values = tiny | LLAMA | {"train_batch_size": None, "hidden_dropout": 0.1}
    expected = train(named(values, tmp_path, "unbroken") | {"gradient_accumulation_steps": 4})
    values = named(values, tmp_path, "moved") | {
        "gradient_accumulation_steps": 2,
        "exit_interval": 2,
    }
    for keys in (
        layout(2, 2, 2, zero=1, sequence=True),
        layout(),
        layout(data=4, zero=3),
        layout(tensor=4),
        layout(data=2, pipe=3),
    ):
        actual = train(values | keys, keys["num_gpus"])
    for key in ("loss", "valid_loss", "grad_norm", "lr", "tokens"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-4)


def test_tied_weights_and_copies_are_stored_once(tiny, tmp_path):
    values = named(tiny | LLAMA | layout(2, 2, 2), tmp_path, "save") | {"train_iters": 1}
    train(values, 8)
    tensors = stored(values["save"])
    assert [name for name in tensors if tensors[name].shape[0] == 301] == [
        f"embedding.word_embeddings.weight{key}" for key in ("", ":exp_avg", ":exp_avg_sq")
    ]
    files = list(Path(values["save"]).glob("*/rank*.safetensors"))
    headers = sum(8 + int.from_bytes(file.read_bytes()[:8], "little") for file in files)
    payload = sum(file.stat().st_size for file in files) - headers
    assert payload == sum(4 * tensor.numel() for tensor in tensors.values())


@pytest.fixture
def halfway(tiny, tmp_path):
    """The config of a run that stopped at step 5 of 10."""
    values = named(tiny, tmp_path, "save") | {"checkpoint_factor": 2}
    train(values | {"exit_interval": 5})
    return values


def test_a_changed_run_is_refused_by_key(halfway, tmp_path):
    other_tokenizer = str(tmp_path / "other.json")
    train_byte_level_bpe([" ".join(map(str, range(999)))], 301).save(other_tokenizer)
    tuned = {"load": halfway["save"], "save": None, "finetune": True}
    for change, message in [
        ({"hidden_size": 64}, "hidden_size is 64, but 32 there"),
        ({"activation": "relu"}, "activation is relu, but gelu there"),
        ({"seed": 5}, "seed"),
        ({"eod_mask_loss": True}, "eod_mask_loss is True, but False there"),
        ({"document_masking": True}, "document_masking is True, but False there"),
        ({"tokenizer_type": "CharLevelTokenizer"}, "is not the one in"),
        ({"vocab_file": other_tokenizer}, "is not the one in"),
        ({"vocab_file": other_tokenizer, **tuned}, "is not the one in"),
        ({"load": halfway["save"], "save": None, "train_iters": 4, "no_load_optim": True}, "past"),
        ({"split": "80,10,10"}, "split"),
        ({"min_lr": 1e-4}, "min_lr is 0.0001, but 0.0 there.*override_lr_scheduler"),
        ({"train_iters": 20}, "lr_decay_iters is 20, but 10 there"),
        ({"train_batch_size": 16}, "train_batch_size is 16, but the run being resumed has 8"),
        ({"train_batch_size": None, "train_micro_batch_size_per_gpu": 3}, "one of 1, 2, 4, 8"),
        ({"optimizer": {"type": "Lion", "params": {"lr": 3e-3}}}, "optimizer.type is lion"),
        ({"load": halfway["save"], "iteration": 2}, "set save to a new folder"),
        ({"load": halfway["save"], "iteration": 3, "save": None}, "Its steps are: 2, 4, 5"),
        ({"load": halfway["save"] + "-typo", "save": None}, "there is no checkpoint at"),
    ]:
        with pytest.raises(UserError, match=message):
            plan(halfway | change)
    assert plan(halfway | {"min_lr": 1e-4, "override_lr_scheduler": True}).start.schedule.min_lr
    kept = plan(halfway | {"min_lr": 1e-4, "use_checkpoint_lr_scheduler": True})
    assert kept.start.schedule.min_lr == 0


def test_the_decayed_rate_is_not_taken_for_the_peak(small, tmp_path):
    values = small | {"warmup": 0, "train_iters": 20, "checkpoint_factor": None}
    broken = named(values, tmp_path, "broken")
    stops = [broken | {"exit_interval": 5}] * 2
    run_ranks(1, attempts, *stops, broken, named(values, tmp_path, "unbroken"))
    rates = column(read_metrics(broken["log_dir"]), "lr")
    assert rates == column(read_metrics(tmp_path / "unbroken-logs"), "lr")
    assert rates[14] == pytest.approx(2.5e-4)


def test_extending_a_run_keeps_its_order(halfway, tmp_path):
    expected = train(named(halfway, tmp_path, "unbroken"))
    longer = train(halfway | {"train_iters": 400, "lr_decay_iters": 10, "exit_interval": 10})
    assert column(longer, "loss") == column(expected, "loss")


def test_finetune_takes_the_weights_alone_and_only_once(halfway, tmp_path):
    still = {"optimizer": {"type": "Adam", "params": {"lr": 0}}, "precision": "bf16"}
    train(halfway | {"precision": "bf16", "no_save_optim": True} | layout(data=2, zero=1), 2)
    values = named(halfway, tmp_path, "tuned") | {"load": halfway["save"], "finetune": True}
    values |= still | layout(data=2, zero=1) | {"exit_interval": 2}
    assert column(train(values, 2), "step") == [1, 2]
    before, after = stored(halfway["save"]), stored(values["save"])
    assert all(torch.equal(after[name], before[name]) for name in before if ":" not in name)
    assert plan(values).start.counters.step == 2


def test_loaded_weights_keep_their_function(tiny, tmp_path):
    sparse = {"attention_config": [[["sparse_variable"], "all"]], "pos_emb": "rotary"}
    sparse["sparsity_config"] = {"block": 1, "num_random_blocks": 3}
    values = named(tiny, tmp_path, "save") | sparse | {"seed": 7, "rotary_emb_base": 500}
    train(values | {"train_iters": 1})
    tuned = named(values, tmp_path, "tuned") | {"load": values["save"], "finetune": True}

    def pattern(keys):
        run = plan(keys)
        model = Transformer(run.config, run.vocab_size, Mesh())
        return model.blocks[0].attention.core.masked.pattern.layout()

    trained_with = pattern(values | {"train_iters": 1})
    assert (pattern(tuned | {"seed": 8, "seq_length": 8}) == trained_with).all()
    assert (pattern(tuned | {"seed": 8, "load": None}) != trained_with).any()
    assert plan(tuned | {"rotary_emb_base": 900}).config.model.rotary_emb_base == 900
    del tuned["rotary_emb_base"]  # forgotten, not changed
    with pytest.raises(UserError, match=r"rotary_emb_base is 10000\.0, but 500\.0 there"):
        plan(tuned)


def test_without_optimizer_state_the_step_is_kept(halfway, tmp_path):
    values = named(halfway, tmp_path, "fresh") | {"load": halfway["save"], "no_load_optim": True}
    metrics = train(values | {"no_save_optim": True, "exit_interval": 2})
    assert (metrics[0]["step"], metrics[0]["lr"]) == (6, 3e-3)  # one step into the schedule
    assert not any(":" in name for name in stored(values["save"]))
    assert column(train(values), "lr")[1] == pytest.approx(3e-3 * 8 / 9)


def test_the_log_reads_as_one_run_after_going_back(halfway):
    expected = repeatable(train(halfway))
    Path(halfway["save"], "latest").write_text("global_step4\r\n")
    with Path(halfway["log_dir"], "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    assert repeatable(train(halfway)) == expected
    assert len(list(Path(halfway["save"]).glob("global_step10.superseded-*"))) == 1
    assert repeatable(train(halfway)) == expected  # with nothing left to do


def test_another_runs_lines_do_not_join_the_log(halfway, tmp_path):
    halfway |= {"log_dir": str(tmp_path / "new-logs")}
    train(halfway | {"save": None, "seed": 5})
    assert len(column(train(halfway | {"weight_decay": 0}), "loss")) == 5
    [console] = Path(halfway["log_dir"]).glob("*_stdout.txt")
    assert "weight_decay changed from 0.1 to 0.0" in console.read_text()


def test_a_validation_that_a_kill_cut_off_is_made_up_for(halfway):
    lines = read_metrics(halfway["log_dir"])
    text = "".join(json.dumps(line) + "\n" for line in lines[:-1])
    Path(halfway["log_dir"], "metrics.jsonl").write_text(text)
    assert "valid_loss" in lines[-1]
    assert train(halfway)[len(lines) - 1] == lines[-1]


def test_rotation_spares_extra_steps_and_what_others_wrote(halfway, tmp_path):
    values = named(halfway, tmp_path, "rotated")
    values |= {"keep_last_n_checkpoints": 2, "extra_save_iters": [0, 3]}
    train(values | {"exit_interval": 4})
    shutil.copytree(Path(halfway["save"], "global_step5"), Path(values["save"], "global_step5"))
    Path(values["save"], "global_step2").rename(tmp_path / "cold")
    Path(values["save"], "global_step2").symlink_to(tmp_path / "cold")
    train(values | {"extra_save_iters": []})
    kept = sorted(path.name for path in Path(values["save"]).iterdir())
    assert kept == [".lock", *(f"global_step{step}" for step in (0, 10, 2, 3, 5, 8)), "latest"]


def test_the_forward_pass_check_notices_another_function(tiny, tmp_path):
    from megatron.checkpoint import Manifest

    values = named(tiny, tmp_path, "save") | {"checkpoint_validation_with_forward_pass": True}
    train(values | {"exit_interval": 2})
    train(values | {"exit_interval": 4} | layout(tensor=2))
    folder = Path(values["save"], "global_step4")
    manifest = Manifest.read(folder)
    changed = manifest.model_copy(update={"probe_loss": manifest.probe_loss + 0.01})
    (folder / "manifest.json").write_bytes(changed.encode())
    with pytest.raises(UserError, match="computes another function"):
        train(values)
