"""`python -m narrowbit --test`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import narrowbit as nb
import oracle
from narrowbit import __main__
from narrowbit._src.checkup import cases, run
from narrowbit._src.runtime import device
from support import RECIPES, for_gpu, normal

CASES = {case.name: case for case in cases.all_cases(__main__._PRESETS)}


@pytest.fixture
def table(native, capsys):
    """Gives the number of failures, and each row's cells."""

    def checked(*chosen):
        on = jax.devices("cpu" if native == "cpu" else None)[0]
        failures = run.report(chosen, on, jax.devices("cpu")[0])
        rows = capsys.readouterr().out.splitlines()[2:-2]
        return failures, [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]

    return checked


def test_every_format_and_preset_has_its_cases():
    for format in oracle.FORMATS:
        assert {f"quantize, {format}", f"few rows, {format}"} <= CASES.keys()
    for recipe in RECIPES.values():
        for op in ("dense", "ragged_dot", "layernorm_mlp"):
            assert f"{op}, {type(recipe).__name__}" in CASES


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(
    ("name", "kind", "route"),
    [
        ("few rows, fp8_e4m3", "sm_90", "few rows"),
        ("attention, causal", "sm_80", "cuda, cuDNN"),
        ("attention, window", "sm_120", "cuda, cuDNN"),
        ("dense, MXFP8BlockScaling", "sm_100", "cuda, cuDNN's block-scaled matmul"),
    ],
)
def test_the_cases_reach_the_kernels_that_take_only_some_shapes(name, kind, route):
    function = functools.partial(CASES[name].function, implementation=None)
    with for_gpu(kind):
        assert route in nb.explain(function, *CASES[name].arrays)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_the_cases_reach_the_kernels_that_only_layers_use():
    def both_passes(name):
        function = functools.partial(CASES[name].function, implementation=None)
        return nb.explain(jax.grad(lambda *x: function(*x).sum()), *CASES[name].arrays)

    with for_gpu("sm_90"):
        assert "and the gradient of gated silu -> hopper" in both_passes("MoE, unquantized")
        assert "of the gradients of heads" in both_passes("attention's projection, DelayedScaling")


def test_right_kernels_pass(table, native):
    names = ["quantize, fp8_e4m3", "attention, decoding", "linear_cross_entropy, unquantized"]

    failures, rows = table(*map(CASES.get, names))

    assert failures == 0
    assert list(dict.fromkeys(row[0] for row in rows)) == names
    assert {row[1] for row in rows} == {"ok"}
    back_ends = [row[4] for row in rows if row[0] == "attention, decoding"]
    is_hopper = device.describe(next(iter(jnp.zeros(()).devices()))).capability == 90
    assert back_ends == ["hopper"] * is_hopper + [native]


def test_the_chains_pass(gpu):
    names = [
        "attention's projection, DelayedScaling",
        "attention's projection, MXFP8BlockScaling",
        "MoE, unquantized",
        "MoE, MXFP8BlockScaling",
        "linear_cross_entropy, MXFP8BlockScaling",
    ]
    assert run.report([CASES[name] for name in names], jax.devices()[0], jax.devices("cpu")[0]) == 0


def faulty(fault):
    """A case of the norm, with `fault` applied to all but the reference's result."""

    def function(x, implementation):
        y = nb.layernorm(x, jnp.ones(32), jnp.zeros(32), implementation=implementation)
        return y if implementation == "reference" else fault(y)

    return cases.Case("faulty", function, (normal(200, 32),))


def raising(_):
    raise RuntimeError("no kernel image\nis | available")


def test_each_kind_of_fault_fails_and_the_rest_goes_on(table):
    faults = [lambda y: y.at[-1].set(0), lambda y: y.at[0, 0].set(jnp.nan)]
    faults += [lambda y: 2 * y - jax.lax.stop_gradient(y), raising, lambda y: y]

    failures, rows = table(*map(faulty, faults))

    assert failures == 4
    assert [row[1] for row in rows] == ["FAILED"] * 4 + ["ok"]
    assert rows[3][4] == "RuntimeError: no kernel image is / available"


@pytest.mark.parametrize(("bound", "status"), [(0, 0), (-1, 1)])
def test_the_exit_status(monkeypatch, capsys, bound, status):
    case = dataclasses.replace(CASES["quantize, fp8_e5m2"], bound=bound)
    monkeypatch.setattr(__main__, "all_cases", lambda _: [case])
    monkeypatch.setattr(__main__, "_routes", lambda _: ())

    assert __main__.main(["--test"]) == status
    assert capsys.readouterr().out.endswith(f"\n{1 - status} of 1 checks passed.\n")
