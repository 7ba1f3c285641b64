"""Google's Gemma, whose Linen modules call `jnp.einsum` under `nn.jit`, as in the tutorial."""

import contextlib
import functools
import io
import re
from pathlib import Path

import pytest

import narrowbit as nb
from closeness import assert_close

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorials" / "gemma.md").read_text()


@functools.cache
def tutorial():
    """Its variables, and what it printed."""
    variables = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for block in re.findall(r"^```python\n(.*?)^```$", TUTORIAL, re.MULTILINE | re.DOTALL):
            exec(block, variables)
    return variables, printed.getvalue()


def test_the_tutorial_runs_and_prints_what_it_shows():
    printed = tutorial()[1]
    print(printed)
    assert f"```text\n{printed}```" in TUTORIAL


@pytest.mark.parametrize("recipe", [nb.DelayedScaling(), nb.MXFP8BlockScaling()], ids=repr)
def test_the_whole_model(recipe):
    model, loss_of, *arguments = map(tutorial()[0].get, ("model", "loss_of", "variables", "tokens"))
    assert_close(loss_of(nb.linen.quantize_model(model, recipe)), loss_of(model), *arguments)
