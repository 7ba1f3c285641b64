"""Checkpoints that other libraries write, read here; and ours, read by them."""

import copy
import importlib
import json
import types
from pathlib import Path

import jax.numpy as jnp
import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from transformers.integrations import finegrained_fp8, mxfp4

import narrowbit as nb

VOCABULARY = 64
TOKENS = torch.arange(24)[None] * 7 % VOCABULARY


@pytest.fixture
def model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
    )
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("finetune")


def numpy(tensor):
    return tensor.detach().float().numpy()


def projections(model):
    return {f"{name}.weight": x for name, x in model.named_modules() if name.endswith("_proj")}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def read_by_transformers(folder):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    is_block = method == "fp8"
    kind = transformers.FineGrainedFP8Config if is_block else transformers.CompressedTensorsConfig
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        quantization_config=kind(dequantize=True),
        output_loading_info=True,
    )
    # Once it dequantizes, Transformers has no use for the scales of activations.
    assert all(".input_" in name for name in report.pop("unexpected_keys"))
    assert not any(report.values())
    return model


def assert_loads_as(folder, format, original, expected, tolerance):
    """`expected(name)` is what the other library reads. It must also be near the original."""
    loaded = nb.checkpoints.load(folder)
    for name, layer in projections(original).items():
        values = np.asarray(loaded[name].dequantize())
        assert loaded[name].format == format
        np.testing.assert_allclose(values, numpy(expected(name)), rtol=tolerance)
        assert error(values, numpy(layer.weight)) < (0.13 if "fp4" in format else 0.04)


def calibrate(layer):
    """Sets the scales from the weight's range, as llm-compressor's plainest observer does."""
    weight, settings = layer.weight.data, layer.quantization_scheme.weights
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, whole)
    layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
    for name in ("input_scale", "input_global_scale"):
        getattr(layer, name, torch.ones(1)).data.fill_(1)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("FP8", "fp8_e4m3"),
        ("FP8_DYNAMIC", "row_e4m3"),
        ("FP8_BLOCK", "block_128x128"),
        ("MXFP8", "mxfp8_e4m3"),
        ("NVFP4", "nvfp4"),
        ("MXFP4", "mxfp4"),
    ],
)
def test_what_compressed_tensors_writes(tmp_path, model, preset, format):
    original = copy.deepcopy(model)
    groups = {"group_0": quantization.preset_name_to_scheme(preset, ["Linear"])}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in projections(model).values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="150KB")
    compressor.update_config(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()

    theirs = projections(read_by_transformers(tmp_path))
    # Their reader rounds to bfloat16.
    assert_loads_as(tmp_path, format, original, lambda name: theirs[name].weight, 2**-8)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("NVFP4_DEFAULT_CFG", "nvfp4"),
        ("FP8_DEFAULT_CFG", "fp8_e4m3"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "row_e4m3"),
    ],
)
def test_what_modelopt_writes(tmp_path, model, preset, format):
    original = copy.deepcopy(model)
    mtq.quantize(model, getattr(mtq, preset), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")

    def theirs(name):
        codes, scales = stored[name], stored[f"{name}_scale"]
        if format != "nvfp4":
            return codes.float() * scales.reshape(-1, 1)
        return NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes).dequantize(
            scale=scales, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )

    assert_loads_as(tmp_path, format, original, theirs, 2**-22)
    # ModelOpt gives these one tensor scale, so that they can be joined.
    qkv = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    assert nb.checkpoints.Reader(tmp_path).read(*qkv, groups=2).shape == (512, 256)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_the_block_fp8_that_transformers_writes(tmp_path, model, dtype):
    kind = "ue8m0" if dtype == torch.float8_e8m0fnu else "float"
    model.config.quantization_config = transformers.FineGrainedFP8Config(scale_fmt=kind)
    owner = types.SimpleNamespace(quantization_config=model.config.quantization_config)
    weights = {name: layer.weight.data for name, layer in projections(model).items()}
    tensors = finegrained_fp8.Fp8Quantize(owner).convert(weights)
    tensors |= {name: x.to(dtype) for name, x in tensors.items() if name.endswith("_inv")}
    others = {name: x for name, x in model.state_dict().items() if name != "lm_head.weight"}
    safetensors.torch.save_file(others | tensors, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)

    theirs = projections(read_by_transformers(tmp_path))
    assert_loads_as(tmp_path, "block_128x128", model, lambda name: theirs[name].weight, 2**-8)


def test_the_experts_of_gpt_oss_and_deepseek_v4(tmp_path):
    torch.manual_seed(0)
    experts = torch.randn(3, 48, 96)
    tensor, scales = MXFP4QTensor.quantize(experts, 32)
    blocks, scales = tensor._quantized_data.reshape(3, 48, 3, 16), scales.reshape(3, 48, 3)
    one = blocks[0].flatten(1).view(torch.int8), scales[0].view(torch.float8_e8m0fnu)
    tensors = {"up_proj_blocks": blocks, "up_proj_scales": scales}
    tensors |= {"w1.weight": one[0].clone(), "w1.scale": one[1].clone()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    loaded = nb.checkpoints.load(tmp_path)

    values = np.asarray(loaded["up_proj"].dequantize())
    assert error(values, numpy(experts)) < 0.13
    np.testing.assert_array_equal(
        values.mT, numpy(mxfp4.convert_moe_packed_tensors(blocks, scales))
    )
    theirs = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(*one, torch.float32)
    np.testing.assert_array_equal(loaded["w1.weight"].dequantize(), numpy(theirs))


@pytest.mark.parametrize("format", ["block_128x128", "row_e4m3"])
def test_transformers_reads_what_we_write(tmp_path, model, format):
    state = {name: x for name, x in model.state_dict().items() if name != "lm_head.weight"}
    tensors = {name: jnp.asarray(numpy(x), jnp.bfloat16) for name, x in state.items()}
    # One projection stays as it is.
    quantized = [name for name in projections(model) if "o_proj" not in name]
    tensors |= {name: nb.quantize(tensors[name], format) for name in quantized}
    nb.checkpoints.save(tmp_path, tensors, model.config.to_dict(), max_shard_bytes=150_000)

    served = read_by_transformers(tmp_path)

    for name, layer in projections(served).items():
        ours = tensors[name].dequantize() if name in quantized else tensors[name]
        # Their reader rounds the scale to bfloat16, and then the product.
        np.testing.assert_allclose(numpy(layer.weight), np.float32(ours), rtol=2**-7)
    assert error(numpy(served(TOKENS).logits), numpy(model(TOKENS).logits)) < 0.15


@pytest.mark.parametrize("format", ["block_128x128", "row_e4m3"])
def test_transformers_serves_the_model_that_the_example_has_tuned(
    tmp_path, model, finetune, capsys, format
):
    model.save_pretrained(tmp_path)
    words = {f"w{i}": i for i in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("w5 w9 w4 w30 w11 " * 20)
    options = "--base=nvfp4 --sequence=19 --validation-windows=1 --steps=20 --learning-rate=3e-3"
    paths = [f"{tmp_path}/text.txt", f"--model={tmp_path}", f"--export={tmp_path}/out"]
    finetune.main([*paths, *options.split(), f"--export-format={format}", "--generate=w5 w9"])

    served = read_by_transformers(tmp_path / "out" / "nvfp4")

    tokens = served.generate(torch.tensor([[5, 9]]), max_new_tokens=8, do_sample=False)[0].tolist()
    assert tokens == [5, 9, 4, 30, 11] * 2
    assert tokenizer.decode(tokens) in capsys.readouterr().out
