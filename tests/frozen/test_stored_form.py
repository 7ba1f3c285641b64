"""The form in which frozen trees are saved."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import narrowbit as nb
from flax import nnx, traverse_util
from packed_support import numbers
from sharding_support import mesh_of
from support import F32, assert_same_bits, normal

STORED = Path(__file__).parents[1] / "stored" / "frozen_v1.npz"
# Each format's type of code, the inputs in one of its blocks, and the type of its scales.
FORMATS = {
    "fp8_e5m2": (jnp.float8_e5m2, None, None),
    "row_e4m3": (jnp.float8_e4m3fn, 2**20, F32),
    "block_128x128": (jnp.float8_e4m3fn, 128, F32),
    "mxfp4": (jnp.float4_e2m1fn, 32, jnp.float8_e8m0fnu),
    "nvfp4_2d": (jnp.float4_e2m1fn, 16, jnp.float8_e4m3fn),
}


def documented_values(key, arrays):
    """The values by the manual's rule, in NumPy."""
    fields = dict(field.split("=") for field in key.split(",") if "=" in field)
    shape, along = (list(map(int, fields[name].split("x"))) for name in ("shape", "along"))
    element, width, scale_dtype = FORMATS[fields["format"]]
    inputs, codes = np.prod([shape[axis] for axis in along]), arrays["codes"]
    if element == jnp.float4_e2m1fn:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    values = codes[..., :inputs].view(element).astype(F32)
    if "scales" in arrays:
        values *= arrays["scales"].view(scale_dtype).astype(F32)[..., np.arange(inputs) // width]
    if "tensor_scale" in arrays:
        values = (values.T * arrays["tensor_scale"].T).T
    order = [axis for axis in range(len(shape)) if axis not in along] + along
    return values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def test_a_stored_file_still_opens_and_is_written_alike():
    with np.load(STORED) as archive:
        stored = traverse_util.unflatten_dict(dict(archive), sep="/")

    @jax.jit
    def both_ways(stored):
        frozen = nb.frozen.from_arrays(stored)
        return nb.frozen.thaw(frozen, F32), nb.frozen.to_arrays(frozen)

    values, again = both_ways(stored)

    assert stored.keys() == FORMATS.keys()
    assert_same_bits(again, stored)
    for format, node in stored.items():
        [(key, arrays)] = node.items()
        assert_same_bits(values[format], documented_values(key, arrays))


def test_what_a_tensor_knows_of_itself_comes_back():
    tensors = [
        nb.ScaledTensor.pack(
            *numbers("block_128x128", (130, 20), 0)[0], format="block_128x128", axis=0
        ),
        jax.jit(lambda x: nb.quantize(x, "nvfp4", hadamard=True))(normal(3, 21)),
    ]

    restored = jax.jit(lambda own: nb.frozen.from_arrays(nb.frozen.to_arrays(own)))(tensors)

    assert jax.tree.structure(restored) == jax.tree.structure(tensors)
    assert_same_bits(*map(jax.jit(nb.frozen.thaw), (restored, tensors)))


def test_orbax_restores_a_sharded_state_without_its_mesh(tmp_path):
    def state():
        kernel = jnp.asarray(normal(2, 32, 48))
        return nnx.State({"out_kernel": nnx.Param(kernel), "scale": nnx.Param(kernel[0, 0])})

    def frozen(state):
        return nb.freeze(state, "nvfp4", min_features=16)

    with jax.set_mesh(mesh_of("explicit", model=2)):
        stored = nb.frozen.to_arrays(frozen(jax.device_put(state(), jax.P("model"))))
    expected = frozen(state())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "base", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "base", nb.frozen.to_arrays(expected))

    assert [x.sharding.spec[-1] for x in jax.tree.leaves(stored["out_kernel"])[:2]] == ["model"] * 2
    assert_same_bits(nb.frozen.from_arrays(restored), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_v1", "_v2", "cannot read.*upgrade narrowbit"),
        ("fp8_e4m3", "fp6", "cannot read"),
        ("along=0", "along=2", "cannot read"),
        ("4x8", "4x9", r"holds codes uint8\[8, 4\].*needs codes uint8\[9, 4\]"),
    ],
)
def test_a_form_that_cannot_be_read(old, new, message):
    key = "narrowbit_frozen_v1,format=fp8_e4m3,dtype=float32,shape=4x8,stack=0,along=0"
    arrays = {"codes": np.zeros((8, 4), np.uint8), "tensor_scale": np.float32(1)}
    with pytest.raises(ValueError, match="from_arrays: head/kernel .*" + message):
        nb.frozen.from_arrays({"head": {"kernel": {key.replace(old, new): arrays}}})
