"""One test for each use of a private name of JAX or Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen.fp8_ops import fp32_max_grad
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from flax import nnx
from narrowbit._src.base import compat

X = np.zeros((4, 6), np.float32)


def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)


def along_a(function):
    return jax.shard_map(function, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"})


def identity_primitive():
    primitive = Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    return primitive


def lowering_context(wrap=lambda function: function):
    """The context in which a primitive is lowered on the mesh."""
    primitive, found = identity_primitive(), []
    mlir.register_lowering(primitive, lambda ctx, x: found.append(ctx) or [x])
    with jax.set_mesh(mesh()):
        jax.jit(wrap(lambda x: primitive.bind(x))).lower(jax.device_put(X, jax.P("a")))
    return found[0]


def test_a_result_varies_where_any_operand_does():
    def check(x):
        operands = [jax.typeof(jnp.zeros(())), jax.typeof(x)]
        result = compat.result_type((3,), jnp.int8, operands)
        assert list(map(compat.varying_axes_of, [*operands, result])) == [set(), {"a"}, {"a"}]
        assert (result.shape, result.dtype) == ((3,), jnp.int8)
        return x

    with jax.set_mesh(mesh()):
        jax.eval_shape(along_a(check), X)


def test_stage_axes():
    found = []
    with jax.set_mesh(mesh()):
        mapped = jax.vmap(lambda x: found.append(compat.stage_axes()) or x, spmd_axis_name="a")
        jax.eval_shape(mapped, X)
    assert (found, compat.stage_axes()) == ([{"a"}], set())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_legacy_mesh():
    assert compat.legacy_mesh().empty
    with mesh():
        assert compat.legacy_mesh() == mesh()


def test_gradients_of_an_extended_dtype_add_up_eagerly():
    def giving(gradient):
        function = jax.custom_vjp(lambda x: jnp.zeros(()))
        extended = jax.lax.convert_element_type(jnp.float32(gradient), fp32_max_grad)
        function.defvjp(lambda x: (function(x), None), lambda *_: (extended,))
        return function

    compat.add_extended_dtypes_eagerly()
    x = jax.lax.convert_element_type(jnp.float32(0), fp32_max_grad)

    (gradient,) = jax.vjp(lambda x: giving(2)(x) + giving(3)(x), x)[1](jnp.ones(()))

    assert jax.lax.convert_element_type(gradient, jnp.float32) == 3


def test_dead_code_goes_by_a_registered_rule():
    primitive, asked = identity_primitive(), []

    def rule(used, equation):
        asked.append(list(used))
        return used, equation if any(used) else None

    compat.register_dead_code_rule(primitive, rule)
    jaxpr = jax.make_jaxpr(lambda x: [primitive.bind(x), primitive.bind(x)][1])(X).jaxpr

    assert len(compat.without_dead_code(jaxpr).eqns) == 1
    assert [True] in asked


def test_a_lowering_sees_the_devices_of_its_program():
    ctx = lowering_context()
    assert (compat.manual_mesh(ctx), compat.program_devices(ctx)) == (None, 4)


def test_a_lowering_sees_the_axes_that_shard_map_leaves():
    found = compat.manual_mesh(lowering_context(along_a))
    assert (found.manual_axes, found.auto_axes) == (("a",), ("b",))


def test_a_lowering_can_leave_shard_map():
    ctx = compat.on_devices(lowering_context(along_a), 2)
    assert (compat.manual_mesh(ctx), compat.program_devices(ctx)) == (None, 2)


def test_tiling():
    split, whole = (jax.NamedSharding(mesh(), spec) for spec in (jax.P("b", "a"), jax.P()))
    np.testing.assert_array_equal(compat.tiling(split, 2), [[0, 1, 0, 1], [0, 0, 1, 1]])
    assert compat.tiling(whole, 2) == ()


class Child(nn.Module):
    def __call__(self):
        storage = compat.linen_apply_storage(self)
        storage["calls"] = storage.get("calls", 0) + 1
        return compat.linen_flag(self, "flag"), storage["calls"]


class Parent(nn.Module):
    @nn.compact
    def __call__(self):
        before = Child()()
        compat.set_linen_flag(self, "flag", 7)
        return before, Child()()


def test_submodules_inherit_flags_and_share_storage_for_one_apply():
    assert compat.linen_flag(Parent(), "flag") is None
    assert [Parent().apply({}) for _ in range(2)] == [((None, 1), (7, 2))] * 2


def test_an_nnx_variable_is_overwritten_from_another_trace():
    variable = nnx.Variable(np.zeros(1))
    jax.eval_shape(lambda: compat.overwrite_nnx_variable(variable, np.ones(1)))
    assert variable[...] == 1


def test_linen_dispatches_every_method_through_one():
    intercepting = type("Sub", (Child,), {compat.LINEN_DISPATCH: nn.nowrap(lambda *_: "seen")})
    assert nn.apply(Child.__call__, intercepting())({}) == "seen"


def test_what_equations_tell():
    def function(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            y = jax.lax.scan(lambda c, row: ((c[1] + x[0], c[0] + row), None), (x[0], x[1]), x)
        return along_a(jnp.sin)(x), y

    with jax.set_mesh(mesh()):
        found = {eqn.primitive.name: eqn for eqn in jax.make_jaxpr(function)(X).eqns}

    assert compat.scope_names(found["scan"]) == ["outer", "inner"]
    assert compat.scope_names(jax.make_jaxpr(jax.vmap(jnp.sin))(X).eqns[0]) == ["vmap()"]
    assert compat.scan_counts(found["scan"]) == (1, 2)
    assert compat.shard_map_axes(found["shard_map"]) == {"a"}


def test_a_closure_cannot_change_nnx_nodes():
    nodes, inside = (nnx.Module(), nnx.Variable(0)), []
    jax.eval_shape(lambda: inside.extend(map(compat.nnx_can_change, nodes)))
    assert (inside, list(map(compat.nnx_can_change, nodes))) == ([False] * 2, [True] * 2)


def test_a_lifted_linen_call_changes_variables_and_a_failed_one_draws_no_key():
    def method(module):
        key = module.make_rng("noise")
        module.put_variable("seen", "flag", jnp.asarray(compat.linen_flag(module, "flag") or 0))
        return key

    def jitted(pure, paths, *arrays):
        assert paths == [()]
        return jax.jit(pure)(*arrays)

    def failing(*arguments):
        jitted(*arguments)
        raise KeyError

    def lifted(module):
        with pytest.raises(KeyError):
            compat.lift_linen_call(failing, method, {}, (module, (), {}))
        return compat.lift_linen_call(jitted, method, {"flag": 7}, (module, (), {}))

    (key, seen), (plain_key, _) = (
        Child().apply({}, method=f, rngs={"noise": jax.random.key(0)}, mutable=True)
        for f in (lifted, method)
    )
    assert (key == plain_key, seen) == (True, {"seen": {"flag": 7}})


def test_the_devices_that_compile_a_program():
    assert set(compat.compiling_devices(lowering_context())) == set(jax.devices("cpu"))


def test_the_default_device():
    last = jax.devices("cpu")[-1]
    with jax.default_device(last):
        assert compat.default_device() == last
    with jax.set_mesh(jax.sharding.Mesh([last], "a")):
        assert compat.default_device() == last


def test_both_passes_of_cudnn_lower():
    def passes(x):
        options = {"scale": 0.5, "is_causal": True, "window": 3}
        out, log_sum_exp = compat.cudnn_attention(x, x, x, **options)
        assert (log_sum_exp.shape, log_sum_exp.dtype) == ((1, 2, 128), np.float32)
        return compat.cudnn_attention(x, x, x, log_sum_exp, out, out, **options)

    traced = jax.jit(passes).trace(np.zeros((1, 128, 2, 8), np.float16))

    assert [result.shape for result in traced.out_info] == [(1, 128, 2, 8)] * 3
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_scaled_matmul_of_cudnn_lowers():
    codes, scales = (
        np.zeros((1, 128, 128), jnp.float8_e4m3fn),
        np.ones((1, 128, 4), jnp.float8_e8m0fnu),
    )
    traced = jax.jit(compat.cudnn_scaled_matmul, static_argnums=4).trace(
        codes, codes, scales, scales, np.dtype(np.float32)
    )
    assert "__cudnn$blockScaledDot" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_real_device_is_not_compile_only():
    assert not compat.is_compile_only(jax.devices()[0])
