"""`Reader` and `load`, on files written here. tests/clients/ has those of the real writers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import checkpoint_support as stored
import narrowbit as nb
from checkpoint_support import E4M3, E8M0, FP8, MODELOPT, compressed, write
from narrowbit.checkpoints import CheckpointError, Reader

W, SHAPE = "up.weight", (136, 160)
NORM = {"norm.weight": np.arange(4).astype(jnp.bfloat16)}
BLOCK, NVFP4 = stored.block_fp8(W, SHAPE), stored.modelopt_nvfp4(W, SHAPE)
PACKED = stored.compressed_nvfp4(W, SHAPE)
MXFP4 = {"quant_method": "mxfp4"}
LAYOUTS = {
    "DeepSeek-V3": (BLOCK, FP8, "block_128x128"),
    "Qwen3": (stored.block_fp8(W, SHAPE, jnp.bfloat16), FP8, "block_128x128"),
    "E8M0": (stored.block_fp8(W, SHAPE, E8M0), FP8, "block_128x128"),
    "DeepSeek-V4 experts": (stored.deepseek_fp4(W, SHAPE), FP8, "mxfp4"),
    "FP8_BLOCK": (stored.plain_fp8(W, SHAPE, (128, 128), (2, 2)), compressed(), "block_128x128"),
    "FP8_DYNAMIC": (stored.plain_fp8(W, SHAPE, (1, 160), (136, 1)), compressed(), "row_e4m3"),
    "flat channels": (stored.plain_fp8(W, SHAPE, (1, 160), (136,)), None, "row_e4m3"),
    "FP8": (stored.plain_fp8(W, SHAPE, SHAPE, (1,)), compressed(), "fp8_e4m3"),
    "NVFP4": (PACKED, compressed(num_bits=4, group_size=16), "nvfp4"),
    "ModelOpt": (NVFP4, MODELOPT, "nvfp4"),
    "gpt-oss": (stored.gpt_oss(W, (2, 8, 64)), MXFP4, "mxfp4"),
    "gpt-oss, original": (stored.gpt_oss(W, (2, 8, 64), "."), None, "mxfp4"),
}
values_of = jax.jit(nb.ScaledTensor.dequantize)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_with_its_exact_values(tmp_path, layout):
    (tensors, values), scheme, format = LAYOUTS[layout]
    # Each part of a weight lies in another shard.
    loaded = nb.checkpoints.load(write(tmp_path, tensors | NORM, scheme, shards=3))

    assert loaded.keys() == {W, *NORM}
    assert (loaded[W].format, loaded[W].shape) == (format, values.shape)
    np.testing.assert_array_equal(values_of(loaded[W]), values)
    np.testing.assert_array_equal(Reader(tmp_path).read(W, dtype=jnp.float32), values)
    np.testing.assert_array_equal(loaded["norm.weight"], NORM["norm.weight"], strict=True)


def test_a_reader_describes_tensors_and_keeps_the_scales_of_activations(tmp_path):
    extra = {"up.input_scale": np.array(2, np.float32), "empty": np.ones((0, 3), np.float32)}
    write(tmp_path, NVFP4[0] | extra, config={"hidden_size": 4})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    reader = Reader(str(tmp_path / "model.safetensors"))

    assert reader.config == {"hidden_size": 4}
    assert {x: (reader.format(x), reader.dtype(x), reader.shape(x)) for x in reader} == {
        W: ("nvfp4", jnp.float4_e2m1fn, SHAPE),
        "up.input_scale": (None, np.float32, ()),
        "empty": (None, np.float32, (0, 3)),
    }
    assert reader["up.input_scale"] == 2
    with pytest.raises(KeyError, match=r"holds no tensor up\.weight_scale"):
        reader["up.weight_scale"]


def test_a_loaded_array_does_not_change_with_its_file(tmp_path):
    # The name's length aligns the values, so that a CPU could use the mapped file as it is.
    for length in range(8, 72, 8):
        path = write(tmp_path, {"x" * length: np.ones(64, np.float32)}) / "model.safetensors"
        (array,) = nb.checkpoints.load(path).values()
        np.memmap(path, np.uint8, "r+")[-256:] = 0
        assert np.asarray(array).all()


JOINS = {
    "whole tiles": (lambda n, i: stored.block_fp8(n, (256, 160), seed=i), "block_128x128"),
    "cut tiles": (lambda n, i: stored.block_fp8(n, (136 >> i, 160), seed=i), "block_1x128"),
    "tensor scales": (lambda n, i: stored.plain_fp8(n, (8, 160), SHAPE, (), seed=i), "row_e4m3"),
    "NVFP4": (lambda n, i: stored.modelopt_nvfp4(n, (8 >> i, 32), seed=i), "nvfp4"),
}


@pytest.mark.parametrize("case", JOINS)
def test_joining_changes_no_value(tmp_path, case):
    make, format = JOINS[case]
    (first, a), (second, b) = make("a.weight", 0), make("b.weight", 1)
    reader = Reader(write(tmp_path, first | second))

    joined = reader.read("a.weight", "b.weight", groups=2)

    assert joined.format == format
    expected = np.vstack([a[: len(a) // 2], b[: len(b) // 2], a[len(a) // 2 :], b[len(b) // 2 :]])
    np.testing.assert_array_equal(values_of(joined), expected)


def test_weights_that_no_one_tensor_can_hold_are_joined_only_dequantized(tmp_path):
    other, values = stored.modelopt_nvfp4("gate.weight", SHAPE, factor=0.7)
    reader = Reader(write(tmp_path, NVFP4[0] | other | NORM))
    with pytest.raises(CheckpointError, match=r"gate\.weight \(nvfp4\) differ in their formats"):
        reader.read(W, "gate.weight")
    with pytest.raises(ValueError, match="differ only in their outputs"):
        reader.read(W, "norm.weight")
    joined = reader.read(W, "gate.weight", dtype=jnp.float32)
    np.testing.assert_array_equal(joined, np.vstack([NVFP4[1], values]))


@pytest.mark.parametrize(
    ("shape", "spec", "kind"),
    [
        ((64, 128), jax.P("x"), AxisType.Explicit),
        ((64, 128), jax.P(None, "x"), AxisType.Auto),
        ((4, 16, 128), jax.P("x"), AxisType.Explicit),
    ],
    ids=str,
)
def test_each_tensor_goes_to_its_devices(tmp_path, shape, spec, kind):
    tensors, values = stored.modelopt_nvfp4(W, shape)
    devices = jax.devices("cpu")
    split = jax.NamedSharding(jax.sharding.Mesh(devices[:4], "x", (kind,)), spec)

    loaded = nb.checkpoints.load(
        write(tmp_path, tensors | NORM),
        device=lambda name, shape: split if shape == values.shape else devices[5],
    )

    assert loaded["norm.weight"].devices() == {devices[5]}
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(loaded[W]))
    assert held == values.size * 9 // 16 // 4 + 4
    np.testing.assert_array_equal(values_of(loaded[W]), values)


def test_a_partition_spec_serves_even_if_it_cannot_split_the_scales(tmp_path):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:4], "x")):
        loaded = nb.checkpoints.load(write(tmp_path, BLOCK[0]), device=jax.P("x"))
        np.testing.assert_array_equal(values_of(loaded[W]), BLOCK[1])


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_only_a_terminal_shows_progress(tmp_path, capsys, monkeypatch, terminal, progress):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    nb.checkpoints.load(write(tmp_path, NORM), progress=progress)
    output = capsys.readouterr()
    assert not output.out
    assert ("Loading" in output.err) == bool(output.err) == (terminal and progress)


def without(tensors, ending):
    return {name: x for name, x in tensors.items() if name != W + ending}


@pytest.mark.parametrize(
    ("tensors", "scheme", "message"),
    [
        ({"up.qweight": np.ones((2, 2), "i")}, {"quant_method": "gptq"}, 'qweight is .* "gptq"'),
        (BLOCK[0], FP8 | {"weight_block_size": [96, 96]}, r"weight is .* is \[96, 96\]"),
        (BLOCK[0], "fp8", "weight is .* malformed"),
        (PACKED[0], compressed(type="int"), "is quantized .* type of group_0's weights"),
        (PACKED[0], compressed(symmetric=False), "symmetric of group_0's weights is false"),
        (PACKED[0], compressed(num_bits=4, group_size=64), "group_size of group_0's weights is"),
        (PACKED[0], compressed() | {"transform_config": {"R1": {}}}, "transform_config is"),
        (NVFP4[0], MODELOPT | {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        (NVFP4[0] | {"up.pre_quant_scale": np.ones(2)}, None, "up.pre_quant_scale belongs to"),
        (PACKED[0] | {f"{W}_zero_point": np.ones(2)}, None, "zero_point belongs to"),
        (without(BLOCK[0], "_scale_inv"), FP8, "up.weight holds F8_E4M3 codes, but its scale"),
        (without(BLOCK[0], ""), FP8, "weight_scale_inv is a scale, but up.weight is missing"),
        (without(NVFP4[0], "_scale_2"), MODELOPT, "lacks its scale up.weight_scale_2"),
        (without(NVFP4[0], "_scale"), MODELOPT, "up.weight is of type U8, or lacks its other"),
        (without(PACKED[0], "_global_scale"), None, "lacks its scale up.weight_global_scale"),
        (without(LAYOUTS["gpt-oss"][0][0], "_scales"), MXFP4, "up.weight_blocks holds U8 codes"),
        (without(LAYOUTS["gpt-oss"][0][0], "_blocks"), MXFP4, "but up.weight_blocks is missing"),
        (without(stored.deepseek_fp4(W, SHAPE)[0], ""), FP8, "up.scale is a scale, but up.weight"),
        (BLOCK[0] | {W: BLOCK[1]}, FP8, "is a scale, but up.weight is of type F32"),
        (BLOCK[0] | {W: np.ones((8, 8), E4M3)}, FP8, r"scale_inv is F32 \(2, 2\), which fits no"),
        (BLOCK[0] | {f"{W}_scale_inv": np.full((2, 2), np.nan)}, FP8, "scale_inv holds nan"),
        (PACKED[0] | {f"{W}_global_scale": np.zeros(1)}, None, "global_scale holds 0.0"),
        (NVFP4[0] | {f"{W}_scale_2": np.ones(2)}, None, "should be one float for each matrix"),
        (PACKED[0] | {W: PACKED[1]}, None, "weight_packed and up.weight are both stored"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_weight_that_cannot_be_read_is_named(tmp_path, tensors, scheme, message):
    with pytest.raises(CheckpointError, match=message):
        nb.checkpoints.load(write(tmp_path, tensors, scheme))


def test_a_name_on_the_hub_is_no_path(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist; for a model on Hugging Face"):
        Reader(tmp_path / "Qwen" / "Qwen3-0.6B-FP8")


def placing(name, file):
    return lambda _: json.dumps({"weight_map": {name: file}}).encode()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("part-0.safetensors", lambda x: x[:-1], "is cut short, from up.weight on"),
        ("part-0.safetensors", lambda x: x[:20], "which should hold up.weight: .* it is damaged"),
        ("part-0.safetensors", lambda x: b"", "which should hold up.weight: the file is cut short"),
        ("part-0.safetensors", lambda x: b"version https://git-lfs.github.com", "git lfs pull"),
        ("part-1.safetensors", None, "part-1.safetensors, which should hold up.weight_scale_inv"),
        ("model.safetensors.index.json", None, "but no model.safetensors.index.json"),
        ("model.safetensors.index.json", lambda x: b"{}", "lacks 'weight_map'"),
        ("model.safetensors.index.json", placing(W, "part-1.safetensors"), "places up.weight in"),
        ("config.json", lambda x: x[:-1], "config.json as a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_folder_is_explained(tmp_path, file, change, message):
    path = write(tmp_path, BLOCK[0], FP8, shards=2) / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        Reader(tmp_path)
