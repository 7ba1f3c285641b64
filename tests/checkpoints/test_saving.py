"""`save`. tests/clients/ opens its files with the real readers."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import narrowbit as nb
from narrowbit.checkpoints import Reader, load, save
from support import F32, normal

X = normal(136, 160, dtype=F32)
OLD = {name: np.full(4, i, np.float32) for i, name in enumerate("abc")}
quantize = jax.jit(nb.quantize, static_argnames=("format", "axis", "hadamard"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("format", "scales", "method", "left"),
    [
        ("block_128x128", ("_scale_inv", [2, 2]), "fp8", "modules_to_not_convert"),
        ("row_e4m3", ("_scale", [136, 1]), "compressed-tensors", "ignore"),
    ],
)
def test_weights_come_back_bit_for_bit(tmp_path, format, scales, method, left):
    weight = quantize(X, format)
    tensors = {"up.weight": weight, "gate.weight": np.asarray(X).T, "step": np.int32(3)}
    save(tmp_path, tensors, {"hidden_size": 160, "quantization_config": {"quant_method": "awq"}})

    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert file.get_slice("up.weight").get_dtype() == "F8_E4M3"
        assert file.get_slice("up.weight" + scales[0]).get_shape() == scales[1]
    reader = Reader(tmp_path)
    scheme = reader.config.pop("quantization_config")
    assert reader.config == {"hidden_size": 160}
    assert (scheme["quant_method"], scheme[left]) == (method, ["gate", "lm_head"])
    assert reader.format("up.weight") == format
    np.testing.assert_equal(reader["up.weight"].unpack(), weight.unpack())
    np.testing.assert_array_equal(reader["gate.weight"], X.T)
    np.testing.assert_array_equal(reader["step"], np.int32(3), strict=True)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_shards_replace_a_checkpoint_only_when_asked_and_leave_other_files(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    save(tmp_path, OLD, {}, max_shard_bytes=32)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    first, second = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    assert index["weight_map"] == {"a": first, "b": first, "c": second}
    assert index["metadata"] == {"total_size": 48}

    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tmp_path, OLD, {})
    save(tmp_path, Reader(tmp_path), {}, overwrite=True)

    assert contents(tmp_path).keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    np.testing.assert_equal(jax.device_get(load(tmp_path)), OLD)


# Two renames name the new shards, four move the old files out, and four the new ones in.
@pytest.mark.parametrize("failing", range(10))
def test_an_interruption_at_any_move_leaves_the_old_checkpoint(tmp_path, monkeypatch, failing):
    save(tmp_path, OLD, {"version": 1}, max_shard_bytes=32)
    before, rename, calls = contents(tmp_path), Path.rename, iter(range(100))

    def interrupted(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, {n: x + 1 for n, x in OLD.items()}, {}, overwrite=True, max_shard_bytes=32)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: {"x.weight": quantize(X, "fp8_e4m3")}, r"x\.weight is ScaledTensor.* pass one"),
        (lambda: {"x.weight": quantize(X, "row_e4m3", axis=0)}, "has a scale for each column"),
        (lambda: {"x.kernel": quantize(X, "row_e4m3")}, "servers apply scales only"),
        (lambda: {"embed_tokens.weight": quantize(X, "row_e4m3")}, "servers apply scales only"),
        (lambda: {"x.weight": quantize(X, "row_e4m3"), "x.weight_scale": X}, "is also the name"),
        (
            lambda: {f"{x}.weight": quantize(X, x) for x in ("row_e4m3", "block_128x128")},
            "use one format",
        ),
        (
            lambda: {"x.weight": quantize(X, "row_e4m3"), "y.weight": X.astype(jnp.float8_e4m3fn)},
            r"would not load: .* y\.weight holds F8_E4M3 codes, but its scale is missing",
        ),
        (lambda: {"__metadata__": X}, "would not load: .*__metadata__"),
        (lambda: {"layer": {"kernel": X}}, "layer is a dict; pass a flat mapping"),
        (lambda: {"x": np.ones(2, jnp.int4)}, "x is of type int4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_servers_would_misread_is_refused(tmp_path, tensors, message):
    save(tmp_path, OLD, {})
    before = contents(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        save(tmp_path, OLD | tensors(), {}, overwrite=True, max_shard_bytes=1)
    assert contents(tmp_path) == before
