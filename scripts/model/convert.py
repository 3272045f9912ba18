"""Downloads a SmolLM2 model and writes it as a GGUF file with 8-bit weights, which llama.cpp can serve.

llama.cpp's own converter needs PyTorch, which is a larger download than the model.

Usage: convert.py MODEL OUTPUT
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Importing it lets NumPy read bfloat16.
import numpy
from huggingface_hub import hf_hub_download
from safetensors import safe_open

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def interleave_halves(weights: numpy.ndarray, heads: int) -> numpy.ndarray:
    """Reorder each head's rows for llama.cpp's rotary embedding.

    Transformers rotates row i of a head's first half with row i of its second half. llama.cpp rotates adjacent rows.
    """
    first, second = numpy.split(numpy.arange(len(weights)).reshape(heads, -1), 2, axis=1)
    return weights[numpy.stack([first, second], axis=-1).ravel()]


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], path: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(path, framework="numpy") as file:
        for name in file.keys():  # noqa: SIM118  The file is not iterable.
            weights = file.get_tensor(name).astype(numpy.float32)
            if heads := rotated.get(name.split(".")[-2]):
                weights = interleave_halves(weights, heads)
            new_name = names[name.removesuffix(".weight")] + ".weight"
            if weights.ndim == 1:
                writer.add_tensor(new_name, weights)
            else:
                writer.add_tensor(new_name, gguf.quantize(weights, QUANTIZATION), raw_dtype=QUANTIZATION)


def convert(model: str, output: str) -> None:
    config, tokenizer = (
        json.loads(Path(hf_hub_download(model, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_name(model)
    add_architecture(writer, config)
    add_tokenizer(writer, config, tokenizer)
    add_weights(writer, config, hf_hub_download(model, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
