"""Residual connections inside the fused layers, against sums outside them, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from fused_support import SWIGLU, mlp_arguments, mlp_step, quickly
from support import BF16, F16, F32, RECIPES, assert_same_bits, normal, with_gradients


def assert_agree(fused, apart, *arguments):
    # Without this, XLA may keep a sum in float32 for the sum that follows it.
    exactly = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    both = jax.jit(lambda *args: (fused(*args), apart(*args)), compiler_options=exactly)
    assert_same_bits(*both(*arguments))


def assert_mlp_adds_its_input(implementation, recipe, tokens, width, dtype):
    options = {"activation": SWIGLU, "recipe": RECIPES[recipe], "implementation": implementation}

    def apart(x, *args, **keywords):
        return x + nb.layernorm_mlp(x, *args, **keywords)

    assert_agree(
        mlp_step(nb.layernorm_mlp, add_input=True, **options),
        mlp_step(apart, **options),
        *mlp_arguments(RECIPES[recipe], (tokens,), width, (2, 128), dtype),
    )


def test_an_mlp_adds_its_input(backend):
    assert_mlp_adds_its_input(backend, "delayed", 21, 40, BF16)


@pytest.mark.parametrize("any_native", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    ("recipe", "tokens", "width", "dtype"),
    [
        ("delayed", 9000, 1160, BF16),  # Several tiles for each thread block, and partial ones.
        ("current", 40, 72, F16),
        ("block", 300, 520, BF16),
        ("mxfp8", 300, 520, BF16),
        ("current", 130, 77, BF16),
        ("current", 130, 264, F32),
    ],
)
def test_hopper_adds_as_it_stores(any_native, recipe, tokens, width, dtype):
    assert_mlp_adds_its_input(any_native, recipe, tokens, width, dtype)


@pytest.mark.parametrize("recipe", [RECIPES["current"], None], ids=["current", "none"])
def test_a_connection_around_two_calls(native, recipe):
    def layer(is_fused, x, scale, first, second):
        hidden = nb.layernorm_dense(x, scale, None, first, recipe=recipe, return_input=is_fused)
        if not is_fused:
            return x + nb.dense(hidden, second, recipe=recipe)
        hidden, x = hidden
        return nb.layernorm_dense(hidden, None, None, second, norm=None, recipe=recipe, residual=x)

    fused, apart = (with_gradients(jax.tree_util.Partial(layer, flag)) for flag in (True, False))
    dy, x = normal(2, 2, 9, 24)
    assert_agree(fused, apart, dy, x, normal(24), normal(24, 16), normal(16, 24))


def test_shards_of_the_depth_add_the_residual_once():
    def layer(x, kernel, residual):
        options = {"norm": None, "recipe": RECIPES["current"], "residual": residual}
        return nb.layernorm_dense(x, None, None, kernel, **options)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "a")
    split = jax.device_put(np.ones((64, 8), F32), jax.NamedSharding(mesh, jax.P("a")))
    y = quickly(layer)(np.ones((4, 64), F32), split, np.full((4, 8), 3, F32))
    np.testing.assert_allclose(y, 67, rtol=1e-6)


def test_what_cannot_be_added_is_refused():
    x, kernel = jnp.ones((4, 8)), jnp.ones((8, 16))
    options = {"norm": None, "recipe": None}
    with pytest.raises(ValueError, match=r"residual is float32 of shape \(4, 8\); pass .*\(4, 16"):
        nb.layernorm_dense(x, None, None, kernel, residual=x, **options)
    with pytest.raises(ValueError, match="residual is given with 2 kernels"):
        nb.layernorm_dense(x, None, None, (kernel, kernel), residual=x @ kernel, **options)
    options |= {"activation": nb.Activation("relu"), "add_input": True}
    with pytest.raises(ValueError, match=r"to add x, pass one of shape \(16, 8\)"):
        nb.layernorm_mlp(x, None, None, (kernel, jnp.ones((16, 4))), **options)


def test_a_block_of_float32_parameters_leaves_xla_no_pass():
    options = {"recipe": RECIPES["current"], "dtype": BF16}
    block = nb.linen.TransformerBlock(
        nb.linen.Attention(4, 16, num_key_heads=2, qk_norm=True, **options),
        nb.linen.MLP(128, **options),
    )
    x = jax.ShapeDtypeStruct((2, 32, 64), BF16)
    variables = jax.eval_shape(block.init, jax.random.key(0), x)
    program = jax.make_jaxpr(with_gradients(block.apply))(x, variables, x)
    on_matrices = {
        eqn.primitive.name
        for eqn in program.eqns
        if any(out.aval.size >= 64 * 64 for out in eqn.outvars)
    }
    views = {"bitcast_convert_type", "copy", "name", "optimization_barrier", "reshape"}
    assert on_matrices - views == {"narrowbit"}
