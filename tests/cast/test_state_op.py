"""The GPU's kernel for delayed scaling's state, and what it leaves to XLA in a block."""

import re

import jax
import numpy as np
import pytest

import narrowbit as nb
from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.state_op import guesses_of, next_state
from support import BF16, F32, RECIPES, assert_same_bits

pytestmark = pytest.mark.parametrize("native", ["cuda"], indirect=True)


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
@pytest.mark.parametrize("length", [1, 5, 1025])
def test_the_kernel_agrees_with_the_reference(native, algorithm, length):
    recipe = nb.DelayedScaling(amax_history_len=length, amax_compute_algo=algorithm)
    rng = np.random.default_rng(length)

    def amaxes(*shape):
        values = rng.uniform(0.5, 9, (2, 6, *shape)) * rng.choice([1, 0, -1], (2, 6, *shape))
        return np.where(rng.random(values.shape) < 0.1, rng.choice([np.inf, np.nan]), values)

    # XLA's division is exact only by powers of two.
    uses = np.tile([1, 0, 4, 0.25, np.nan, -1], (2, 1))
    state = {"amax_history": amaxes(3, length), "last_amax": amaxes(3), "uses": uses}
    state["amax_history"][1, :3] = 0
    operands = jax.tree.map(F32.type, (state, (amaxes(3), None, amaxes(3))))

    def both(implementation):
        def lane(state, peaks):
            arguments = Caster("test", implementation), recipe, state
            return guesses_of(*arguments), next_state(*arguments, peaks)

        return jax.jit(jax.vmap(lane))(*operands)

    assert_same_bits(both(native), both("reference"))


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("delayed", BF16), ("current", F32), ("block", BF16), ("mxfp8", F32)]
)
def test_a_block_leaves_xla_no_kernel(native, recipe, dtype):
    options = {"recipe": RECIPES[recipe], "dtype": BF16, "param_dtype": dtype}
    block = nb.linen.TransformerBlock(
        nb.linen.Attention(32, 128, num_key_heads=8, **options), nb.linen.MLP(8192, **options)
    )
    x = jax.ShapeDtypeStruct((2, 4096, 4096), BF16)
    variables = jax.eval_shape(block.init, jax.random.key(0), x)

    def step(variables, x, dy):
        y, backward = jax.vjp(block.apply, variables, x)
        return y, backward(dy)

    program = jax.jit(step).lower(variables, x, x).compile().as_text()

    entry = program[program.index("\nENTRY") :]
    assert re.findall(r".* fusion\(.*", entry) == []
    assert entry.count('"narrowbit_read_states"') == 8 * (recipe == "delayed")
