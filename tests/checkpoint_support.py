"""Stored weights in each writer's layout, with their values worked out in NumPy."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def write(folder, tensors, scheme=None, shards=1, config=None):
    folder.mkdir(exist_ok=True)
    settings = (config or {}) | ({"quantization_config": scheme} if scheme else {})
    (folder / "config.json").write_text(json.dumps(settings))
    places = dict.fromkeys(tensors, "model.safetensors")
    if shards > 1:
        places = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(tensors)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        part = {name: tensors[name] for name in tensors if places[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    return folder


def _spread(scales, shape, height, width):
    full = scales.astype(np.float32).repeat(height, -2).repeat(width, -1)
    return full[..., : shape[-2], : shape[-1]]


def _scales(rng, shape, height, width, dtype):
    extents = *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)
    return rng.uniform(0.05, 0.2, extents).astype(np.float32).astype(dtype)


def fp8(shape, block=(128, 128), dtype=np.float32, seed=0):
    """Codes, scales and values."""
    rng = np.random.default_rng(seed)
    codes = rng.normal(size=shape).astype(np.float32).astype(E4M3)
    scales = _scales(rng, shape, *block, dtype)
    return codes, scales, codes.astype(np.float32) * _spread(scales, shape, *block)


def fp4(shape, width, dtype, seed=0):
    """Pairs of codes, scales and values."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, shape, np.uint8)
    scales = _scales(rng, shape, 1, width, dtype)
    values = E2M1_VALUES[codes] * _spread(scales, shape, 1, width)
    return codes[..., ::2] + 16 * codes[..., 1::2], scales, values


def block_fp8(name, shape, dtype=np.float32, seed=0):
    codes, scales, values = fp8(shape, dtype=dtype, seed=seed)
    return {name: codes, f"{name}_scale_inv": scales}, values


def plain_fp8(name, shape, block, scale_shape, seed=0):
    codes, scales, values = fp8(shape, block, jnp.bfloat16, seed)
    return {name: codes, f"{name}_scale": scales.reshape(scale_shape)}, values


def modelopt_nvfp4(name, shape, factor=0.3, seed=0):
    codes, scales, values = fp4(shape, 16, E4M3, seed)
    factor = np.array(factor, np.float32)
    return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": factor}, values * factor


def compressed_nvfp4(name, shape):
    codes, scales, values = fp4(shape, 16, E4M3)
    tensors = {"packed": codes, "scale": scales, "global_scale": np.array([8], np.float32)}
    return {f"{name}_{part}": x for part, x in tensors.items()}, values / 8


def gpt_oss(name, shape, joint="_"):
    codes, scales, values = fp4(shape, 32, E8M0)
    blocks = codes.reshape(*shape[:-1], -1, 16)
    return {f"{name}{joint}blocks": blocks, f"{name}{joint}scales": scales.view(np.uint8)}, values


def deepseek_fp4(name, shape):
    codes, scales, values = fp4(shape, 32, E8M0)
    return {name: codes.view(np.int8), name.replace("weight", "scale"): scales}, values
