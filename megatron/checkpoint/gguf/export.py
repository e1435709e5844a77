"""A checkpoint written as one GGUF file, a tensor at a time."""

import math
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from megatron.checkpoint.gguf.vocabulary import add_vocabulary
from megatron.checkpoint.huggingface.export import ExportOptions, ExportSource
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.model_folder import stop_tokens
from megatron.checkpoint.huggingface.parts import Part
from megatron.checkpoint.huggingface.weight_export import RowReader, exported_dtype
from megatron.checkpoint.native.tensor_file import bytes_of
from megatron.config import ModelConfig
from megatron.errors import UserError
from megatron.model.embedding import angle_tables
from megatron.model.head import EMBEDDING_NAME
from megatron.model.size import parameter_shapes
from megatron.storage.outputs import OutputFile

_OUTPUT_LAYER = "head.weight"
_TYPES = {
    torch.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}
# llama.cpp needs these in fp32, as it does every vector.
_FP32_MATRICES = ("ffn_gate_inp.weight", "position_embd.weight")


def export(checkpoint: Checkpoint, output: Path, options: ExportOptions) -> str:
    """Write the checkpoint to the file `output`, and return a report for the user."""
    source = ExportSource.of(checkpoint, options)
    if source.tokenizer is None or options.lora == "adapter":
        flag = "--lora adapter" if source.tokenizer else "--no_save_tokenizer"
        raise UserError(f"a GGUF file holds a whole model and its tokenizer. Leave {flag} out.")
    architecture, model = _architecture_of(source), source.config.model
    file = OutputFile(
        output, "--output_dir", options.overwrite, source.inputs, "export", source.work, b"GGUF"
    )
    file.check()
    # The padding rows are left out, so that llama.cpp cannot sample an id that has no token.
    size = min(source.tokenizer.vocab_size, checkpoint.vocab_size)
    writer = GGUFWriter(None, architecture.name)
    architecture.add_keys(writer, model)
    stops = stop_tokens(checkpoint, source.tokenizer)
    warnings = add_vocabulary(writer, source.tokenizer, size, stops)
    if options.pad_token_id is not None:
        if options.pad_token_id not in range(size):
            raise UserError(f"--pad-token-id must be an id from 0 to {size - 1}")
        writer.add_pad_token_id(options.pad_token_id)
    with file.replacing() as draft:
        dtype = _write(draft, writer, source, _parts(source, architecture, size))
    written = f"a GGUF {architecture.name} model in {str(dtype).removeprefix('torch.')}"
    return source.report(output, written, warnings)


def _architecture_of(source: ExportSource) -> Architecture:
    model, location, name = source.config.model, source.checkpoint.location, source.family.type
    if source.family.task != "lm":
        raise UserError(
            f"GGUF export takes language models, and {location} has the task "
            f"{source.family.task}. Export to a folder instead."
        )
    if name not in ARCHITECTURES and not source.options.architecture:  # Phi-4 is also a Llama
        families = Family.registered()
        fitting = (each for each in ARCHITECTURES if not families[each].unsupported_keys(model))
        name = next(fitting, name)
    if name not in ARCHITECTURES:
        raise UserError(
            f"{location} holds a {name} model, and GGUF export takes {', '.join(ARCHITECTURES)}. "
            "Export to a folder, and try llama.cpp's convert_hf_to_gguf.py on that."
        )
    architecture = ARCHITECTURES[name]
    if unsupported := list(architecture.unsupported_keys(model)):
        raise UserError(
            f"llama.cpp's {architecture.name} architecture cannot express the model in {location}: "
            f"{'; '.join(unsupported)}. Export to a folder instead."
        )
    return architecture


def _parts(source: ExportSource, architecture: Architecture, size: int) -> list[tuple[str, Part]]:
    """Each GGUF tensor, after the name of the tensor of deepy's that it is cut from."""
    model, parts = source.config.model, []
    for name, shape in parameter_shapes(source.config, source.checkpoint.vocab_size).items():
        rows = size if name in (EMBEDDING_NAME, _OUTPUT_LAYER) else shape[0]
        own = architecture.parts(model, name, rows)
        if name == EMBEDDING_NAME and not (model.no_weight_tying or architecture.can_tie):
            own += architecture.parts(model, _OUTPUT_LAYER, rows)
        parts += [(name, part) for part in own]
    return parts


def _write(
    path: Path, writer: GGUFWriter, source: ExportSource, parts: list[tuple[str, Part]]
) -> torch.dtype:
    """Write the header and then the tensors. Returns the matrices' dtype."""
    tensors = source.tensors()
    main_dtype = exported_dtype(tensors, EMBEDDING_NAME, source.precision)
    writer.add_file_type(_TYPES[main_dtype][1])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    dtypes = []
    for name, part in parts:
        shape = part.shape(tensors.shapes[name])
        is_fp32 = len(shape) == 1 or part.name.endswith(_FP32_MATRICES)
        dtypes.append(torch.float32 if is_fp32 else main_dtype)
        _declare(writer, part.name, shape, dtypes[-1])
    if (factors := _rope_factors(source.config.model)) is not None:
        _declare(writer, "rope_freqs.weight", factors.shape, factors.dtype)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rows = RowReader(tensors)
    with path.open("ab") as file:  # `writer` would need a layer's experts in memory all at once
        for (name, part), dtype in zip(parts, dtypes, strict=True):
            writer.write_padding(file, file.tell())
            rows.copy(name, part, dtype, file)
        if factors is not None:
            writer.write_padding(file, file.tell())
            file.write(bytes_of(factors))
        writer.write_padding(file, file.tell())
    return main_dtype


def _declare(writer: GGUFWriter, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    size = math.prod(shape) * dtype.itemsize
    writer.add_tensor_info(name, shape, np.dtype("void"), size, raw_dtype=_TYPES[dtype][0])


def _rope_factors(model: ModelConfig) -> torch.Tensor | None:
    """The divisor of each rotary frequency under `llama3` scaling."""
    rotary = model.attention_layers[0].rotary
    if not (rotary and rotary.scaling and rotary.scaling.rope_type == "llama3"):
        return None
    width, base, scaling = rotary
    tables = (angle_tables(2, width, base, each, torch.device("cpu")) for each in (None, scaling))
    plain, scaled = (sin[1].atan2(cos[1]) for cos, sin in tables)  # the angles of position 1
    return plain / scaled
