"""Random checkpoints in GPT-NeoX's formats, for the variants that no recorded run covers."""

import json
import sys
from dataclasses import dataclass, field
from types import ModuleType
from unittest import mock

import numpy as np
import torch

from megatron.config import Config
from megatron.model import parameter_shapes

VOCAB = 324
STEP, SKIPPED, BATCH = 7, 2, 8
MOMENTS = ("exp_avg", "exp_avg_sq")
BASE = {
    "num_layers": 3,
    "hidden_size": 12,
    "num_attention_heads": 6,
    "max_position_embeddings": 16,
    "no_weight_tying": True,
}
_SCALER_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_SCALER = {"cur_scale": 512.0, "cur_iter": 7, "last_overflow_iter": 3, "scale_window": 1000}


class DynamicLossScaler:
    __module__ = _SCALER_MODULE

    def __init__(self):
        vars(self).update(_SCALER, cur_hysteresis=2)


def save(content, path):
    """`torch.save`, with DeepSpeed's scaler importable for just that long."""
    parts = _SCALER_MODULE.split(".")
    names = [".".join(parts[: end + 1]) for end in range(len(parts))]
    modules = {name: ModuleType(name) for name in names}
    modules[_SCALER_MODULE].DynamicLossScaler = DynamicLossScaler
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, path)


@dataclass
class NeoxRun:
    """`truth` is the whole model and Adam's moments, in our names and row orders."""

    keys: dict = field(default_factory=dict)
    tp: int = 1
    pp: int = 1
    dp: int = 1
    state: str | None = None
    """plain, fp16, fp16_unfused, zero or bf16."""
    dtype: torch.dtype = torch.float32
    names: str = "current"
    """current, old or te."""
    groups: int = 2
    ds_config: dict = field(default_factory=dict)
    ds_version: str = "0.16.5+91d1c55"
    stored_keys: dict = field(default_factory=dict)
    """What the config files say otherwise."""
    buffers: dict = field(default_factory=dict)
    """Added to each block: a tensor for each tensor rank."""

    def __post_init__(self):
        self.keys = BASE | self.keys
        config = Config.from_values(self.keys)
        self.model = config.model
        generator = torch.Generator().manual_seed(0)
        self.truth = {
            name + suffix: torch.rand(shape, generator=generator)
            for name, shape in parameter_shapes(config, VOCAB).items()
            for suffix in ("", *(f":{moment}" for moment in MOMENTS))
        }

    def write(self, root):
        self.folder = root / f"global_step{STEP}"
        (self.folder / "configs").mkdir(parents=True)
        (self.folder / "configs/model.yml").write_text(json.dumps(self.keys | self.stored_keys))
        for rank in range(self.tp):
            layers = self._layers(rank, "")
            for layer, tensors in layers.items():
                layers[layer] = {name: values.to(self.dtype) for name, values in tensors.items()}
                if 2 <= layer < self.model.num_layers + 2:
                    layers[layer] |= {name: each[rank] for name, each in self.buffers.items()}
                if self.pp:
                    name = f"layer_{layer:02}-model_{rank:02}-model_states.pt"
                    save(layers[layer], self.folder / name)
            module = {
                f"sequential.{layer}.{name}": values
                for layer, tensors in layers.items()
                for name, values in tensors.items()
            }
            for stage in range(max(self.pp, 1)):
                content = self._metadata() | {"module": None if self.pp else module}
                content |= self._optimizer(stage, rank)
                save(content, self.folder / f"mp_rank_{stage * self.tp + rank:02}_model_states.pt")
        return self.folder

    def _metadata(self):
        sizes = {key: self.keys[key] for key in BASE if key != "no_weight_tying"}
        return {
            "iteration": STEP,
            "global_steps": STEP,
            "global_samples": STEP * BATCH,
            "skipped_steps": SKIPPED,
            "mp_world_size": self.tp * max(self.pp, 1),
            "args": sizes | {"model_parallel_size": self.tp},
            "lr_scheduler": {
                "start_lr": 3e-3,
                "warmup_iter": 1.0,
                "num_iters": STEP - SKIPPED,
                "decay_style": "linear",
                "end_iter": 10,
                "min_lr": 0.0,
            },
            "np_rng_state": np.random.RandomState(0).get_state(),
            "ds_config": {"train_batch_size": BATCH} | self.ds_config,
            "ds_version": self.ds_version,
        }

    def _layers(self, rank, suffix):
        """One tensor rank's weights, or one of their moments."""
        model, last = self.model, self.model.num_layers + 3
        layers = {layer: {} for layer in (0, *range(2, last - 1), last)}
        for name in (name for name in self.truth if ":" not in name and name != "rpe.weight"):
            owner, _, own_name = name.partition(".")
            shard = self._shard(name, rank, suffix)
            if name == "head.weight":
                layers[last + 1] = {"final_linear.weight": shard}
                continue
            layer = {"embedding": 0, "head": last}.get(owner)
            tensors = layers[int(owner[5:]) + 2 if layer is None else layer]
            if own_name == "attention.dense.weight" and model.pos_emb == "rpe":
                tensors["attention.rpe.weight"] = self._shard("rpe.weight", rank, suffix)
            is_replaced = self.names == "te" and own_name.startswith("post_")
            if is_replaced or (model.gpt_j_tied and own_name.startswith("input_")):
                unused = "post_attention_layernorm." + own_name.rpartition(".")[2]
                tensors[unused] = torch.full_like(shard, 9)
            tensors |= self._named(own_name, shard)
        return layers

    def _shard(self, name, rank, suffix):
        model, values = self.model, self.truth[name + suffix]

        def own(tensor, dim=0):
            return tensor.chunk(self.tp, dim)[rank].clone()

        if "query_key_value" in name:
            counts = [model.num_attention_heads, model.kv_heads, model.kv_heads]
            heads = [
                own(part) for part in values.unflatten(0, (-1, model.head_width)).split(counts)
            ]
            if model.kv_heads == model.num_attention_heads:
                return torch.stack(heads, 1).flatten(0, 2)
            return torch.cat(heads).flatten(0, 1)
        if ".experts." in name:  # their gradients are divided by the number of ranks
            return own(values) / self.tp ** ["", ":exp_avg", ":exp_avg_sq"].index(suffix)
        if "linear1" in name:
            return torch.cat([own(half) for half in values.chunk(1 + model.gated)])
        if name.endswith(("dense.weight", "linear2.weight", "rpe.weight")):
            return own(values, 1)
        if name.endswith(("dense.bias", "linear2.bias")) and model.gpt_j_residual and not suffix:
            return values * (rank + 1) / sum(range(1, self.tp + 1))
        is_per_head = "qk_layernorm" in name and values.ndim == 2
        if is_per_head or name.endswith(("word_embeddings.weight", "head.weight")):
            return own(values)
        return values.clone()

    def _named(self, name, shard):
        name = name.replace("router.", "router.layer.").replace("experts.", "experts.mlp.")
        if name.endswith("norm.weight"):
            gain = {"rmsnorm": "scale", "scalenorm": "g"}.get(self.model.norm, "weight")
            name = name.replace("weight", gain)
        if self.names == "old" and self.model.gated and "linear1" in name:
            value, gate = (half.clone() for half in shard.chunk(2))
            return {name.replace("linear1", "w1"): gate, name.replace("linear1", "w3"): value}
        renamings = {
            "current": {},
            "old": {
                "linear1": "dense_h_to_4h",
                "linear2": "w2" if self.model.gated else "dense_4h_to_h",
            },
            "te": {
                "query_key_value": "qkv",
                "dense": "proj",
                "linear1.": "fc1_",
                "linear2.": "fc2_",
                "post_attention_layernorm.": "mlp.layer_norm_",
            },
        }
        for ours, theirs in renamings[self.names].items():
            name = name.replace(ours, theirs)
        return {name: shard}

    def _stage_groups(self, stage, rank, suffix):
        """A stage's optimizer groups, each from a parameter's path to its tensor."""
        layers, is_tied = self._layers(rank, suffix), not self.model.no_weight_tying
        stages = max(self.pp, 1)
        held = np.array_split(sorted(layers), stages)[stage].tolist()
        if is_tied and 0 < stage == stages - 1:
            held.insert(0, 0)
        groups = [{} for _ in range(self.groups)]
        for layer in held:
            prefix = "tied_modules.embed" if is_tied and layer == 0 else layer
            for name, values in layers[layer].items():
                if "rpe" in name and any("rpe" in path for path in groups[0]):
                    continue
                is_exempt = name.endswith(".bias") or "norm." in name
                path = f"{prefix}.{name}" if self.pp else f"sequential.{layer}.{name}"
                groups[-1 if is_exempt else 0][path] = values
        return groups

    def _optimizer(self, stage, rank):
        if self.state is None:
            return {"optimizer": None}
        named = self._stage_groups(stage, rank, "")
        kinds = [named, *(self._stage_groups(stage, rank, f":{moment}") for moment in MOMENTS)]
        masters, *moments = ([list(group.values()) for group in groups] for groups in kinds)
        fp16 = _SCALER | {"dynamic_loss_scale": True}
        if self.state in ("plain", "fp16_unfused"):
            adam = _adam(*moments)
            paths = [path for group in named for path in group]
            for number, path in enumerate(paths):
                if self.model.gpt_j_tied and "post_attention" in path:  # it gets no gradient
                    del adam["state"][number]
            unfused = fp16 | {"optimizer_state_dict": adam, "fp32_groups": masters}
            return {"optimizer": adam if self.state == "plain" else unfused}
        if self.state == "fp16":
            adam = _adam(*([[_flat(group)] for group in groups] for groups in moments))
            flat = [_flat(group) for group in masters]
            return {"optimizer": fp16 | {"optimizer_state_dict": adam, "fp32_groups_flat": flat}}
        for data_rank in range(self.dp):
            self._write_partition(data_rank, stage * self.tp + rank, masters, moments)
        shapes = [{path: values.shape for path, values in group.items()} for group in named]
        return {"optimizer": None, "param_shapes": shapes}

    def _write_partition(self, data_rank, model_rank, masters, moments):
        def own(group, padded=True):
            flat = _flat(group)
            size = 2 * -(-len(flat) // (2 * self.dp))
            flat = torch.cat([flat, torch.zeros(size * self.dp - len(flat))]) if padded else flat
            return flat[data_rank * size : (data_rank + 1) * size].clone()

        is_bf16 = self.state == "bf16"
        state = {
            "base_optimizer_state": _adam(*([[own(g)] for g in groups] for groups in moments)),
            "single_partition_of_fp32_groups": [own(group, padded=is_bf16) for group in masters],
            "group_paddings": [len(own(group)) - len(own(group, False)) for group in masters],
            "partition_count": [self.dp] * self.groups,
        }
        if not is_bf16:
            state |= {"dynamic_loss_scale": True, "loss_scaler": DynamicLossScaler()}
        name = f"zero_pp_rank_{data_rank}_mp_rank_{model_rank:02}_optim_states.pt"
        save({"optimizer_state_dict": state}, self.folder / ("bf16_" * is_bf16 + name))


def _flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _adam(first_moments, second_moments):
    """As Apex's Adam saves itself, with the step in each group."""
    state, groups = {}, []
    for first, second in zip(first_moments, second_moments, strict=True):
        numbers = list(range(len(state), len(state) + len(first)))
        groups.append({"step": STEP - SKIPPED, "params": numbers})
        for number, *pair in zip(numbers, first, second, strict=True):
            state[number] = dict(zip(MOMENTS, pair, strict=True))
    return {"state": state, "param_groups": groups}
