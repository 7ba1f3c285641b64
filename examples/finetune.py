"""Loads a pretrained Llama-family model into narrowbit's layers, and fine-tunes it on a text.

For bf16 and each recipe, it reports the perplexity on the start of the text, before and after a few
steps on the rest.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Column, Table
from tokenizers import Tokenizer

import checkpoints
import narrowbit as nb
import pretrained
import texts
from llama_config import Config
from train import RECIPES

Tree = Any
Windows = NDArray[np.int32]  # [windows, sequence + 1]


class Decoder(nn.Module):
    """Maps tokens to the last norm's result, and gives the head, [vocabulary, width], beside it."""

    config: Config
    recipe: nb.Recipe | None = None
    skipped: frozenset[str] = frozenset()  # the paths of the layers that get no recipe
    dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config
        embed = nn.Embed(config.vocabulary, config.width, self.dtype, name="embed")
        head = embed if config.tied_head else nn.Embed(config.vocabulary, config.width, name="head")
        x = embed(tokens)
        for index in range(config.layers):
            x = self.block(index)(x)
        norm = nb.linen.Norm(epsilon=config.norm_epsilon, dtype=self.dtype, name="norm")
        return norm(x), head.embedding

    @nn.nowrap
    def block(self, index: int) -> nn.Module:
        config, name = self.config, f"layers_{index}"
        window = None if index in config.unwindowed else config.window

        def options(part: str) -> dict[str, Any]:
            recipe = None if f"{name}/{part}" in self.skipped else self.recipe
            # Without a parent, a layer becomes a part of the block.
            return {
                "recipe": recipe,
                "epsilon": config.norm_epsilon,
                "dtype": self.dtype,
                "parent": None,
            }

        attention = nb.linen.Attention(
            config.heads,
            config.head_width,
            num_key_heads=config.key_heads,
            rotary_base=config.rotary_base,
            rotary_scaling=config.rotary_scaling,
            qk_norm=config.qk_norm,
            local_window_size=window and (window - 1, 0),
            use_bias=config.qkv_bias,
            use_out_bias=config.output_bias,
            **options("attention"),
        )
        mlp = nb.linen.MLP(config.hidden_width, use_bias=config.mlp_bias, **options("mlp"))
        return nb.linen.TransformerBlock(attention, mlp, name=name)


def skipped_layers(patterns: list[str], blocks: int) -> frozenset[str]:
    """The paths that the patterns match. One that matches a block covers both of its layers."""
    layers = [
        (f"layers_{i}", f"layers_{i}/{x}") for i in range(blocks) for x in ("attention", "mlp")
    ]
    skipped: set[str] = set()
    for pattern in patterns:
        found = {paths[1] for paths in layers if any(fnmatchcase(x, pattern) for x in paths)}
        if not found:
            raise ValueError(
                f"--skip has {pattern!r}, which matches no layer; the paths run from "
                f"{layers[0][1]} to {layers[-1][1]}, and * stands for any text"
            )
        skipped |= found
    return frozenset(skipped)


def cut_windows(text: str, tokenizer: Tokenizer, sequence: int, needed: int) -> Windows:
    """Consecutive parts of the text. Each starts as the tokenizer starts a text, if it does."""
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    start = np.array(tokenizer.encode("").ids[:1], np.int32)
    length = sequence + 1 - len(start)
    if len(tokens) < needed * length:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, but {needed} windows take "
            f"{needed * length:,}; use a longer text, or a smaller --sequence or "
            "--validation-windows"
        )
    parts = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.hstack([np.tile(start, (len(parts), 1)), parts])


def loss(model: Decoder, variables: Tree, window: Windows, key: jax.Array) -> jax.Array:
    output: Any = model.apply(variables, window[None, :-1], rngs={"sr_rng": key})
    hidden, head = output
    return nb.linear_cross_entropy(hidden, head, window[None, 1:], transposed=True)


@dataclass(frozen=True)
class Tuner:
    model: Decoder
    learning_rate: float

    def variables(self, params: Tree, window: Windows) -> Tree:
        """The checkpoint's parameters, and the recipe's state if it has one."""
        return {"params": jax.device_put(params), **self._fresh_state(window)}

    def perplexity(self, variables: Tree, windows: Windows) -> float:
        return float(np.exp(np.mean([self._loss(variables, window) for window in windows])))

    def train(
        self,
        name: str,
        variables: Tree,
        windows: Windows,
        store: checkpoints.Store,
        on_step: Callable[[float], None],
    ) -> Tree:
        """Takes a step on each window. If `store` has a run of this name, it goes on from there."""
        (variables, optimizer_state), record = store.restore(
            name, (variables, self._optimizer.init(variables)), {"losses": []}
        )
        losses = record["losses"]
        for stop in store.stops(len(losses), len(windows)):
            for step in range(len(losses), stop):
                value, gradients = self._gradients(variables, windows[step], jax.random.key(step))
                variables, optimizer_state = self._update(variables, optimizer_state, gradients)
                losses.append(float(value))
                on_step(losses[-1])
            store.save(name, (variables, optimizer_state), record)
        return variables

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        adam = optax.adamw(self.learning_rate)
        return nb.wrap_optimizer(optax.chain(optax.clip_by_global_norm(1.0), adam))

    @partial(jax.jit, static_argnames="self")
    def _fresh_state(self, window: Windows) -> Tree:
        variables = self.model.init(jax.random.key(0), window[None])
        return {name: tree for name, tree in variables.items() if name != "params"}

    @partial(jax.jit, static_argnames="self")
    def _loss(self, variables: Tree, window: Windows) -> jax.Array:
        return loss(self.model, variables, window, jax.random.key(0))

    @partial(jax.jit, static_argnames="self")
    def _gradients(self, variables: Tree, window: Windows, key: jax.Array) -> Any:
        return jax.value_and_grad(loss, argnums=1)(self.model, variables, window, key)

    @partial(jax.jit, static_argnames="self", donate_argnames="optimizer_state")
    def _update(self, variables: Tree, optimizer_state: Tree, gradients: Tree) -> tuple[Tree, Tree]:
        updates, optimizer_state = self._optimizer.update(gradients, optimizer_state, variables)
        return optax.apply_updates(variables, updates), optimizer_state


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    texts.add_encoding_flag(parser)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on Hugging Face (default: %(default)s)",
    )
    parser.add_argument(
        "--recipes", nargs="*", choices=RECIPES, default=list(RECIPES), help="default: all"
    )
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        metavar="PATTERN",
        help="layers to leave in bf16 beside the output head, such as '*/mlp' or layers_0",
    )
    parser.add_argument(
        "--numerics", type=Path, metavar="FOLDER", help="write each recipe's numerics report here"
    )
    checkpoints.add_flags(parser, every=100)
    for flag, default, lowest, text in (
        ("--sequence", 256, 1, "tokens in a window"),
        ("--validation-windows", 16, 1, "windows that the perplexity is measured on"),
        ("--steps", 8, 0, "training steps, of one window each"),
        ("--learning-rate", 5e-5, 0, "AdamW's"),
    ):
        kind = partial(_number, type(default), lowest)
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{text} (default: {default})"
        )
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(arguments)
    try:
        text = texts.read(args.text, args.encoding)
        checkpoint = pretrained.load(args.model)
        held_out = args.validation_windows
        windows = cut_windows(text, checkpoint.tokenizer, args.sequence, held_out + 1)
        skipped = skipped_layers(args.skip, checkpoint.config.layers)
        if args.numerics:
            args.numerics.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, pretrained.CheckpointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    validation, training = windows[:held_out], windows[held_out:]

    console = Console(markup=False, highlight=False, soft_wrap=True)
    layers = 2 * checkpoint.config.layers
    console.print(
        f"{args.model} on {jax.devices()[0].device_kind}: {layers - len(skipped)} of {layers} "
        f"layers quantized; perplexity of {validation[:, 1:].size:,} tokens"
    )
    names = "model", "skip", "sequence", "validation_windows", "steps", "learning_rate"
    settings = {name: getattr(args, name) for name in names}
    settings["text"] = checkpoints.digest(text.encode())
    store = checkpoints.Store(args.checkpoints, args.save_every, settings)
    batches = training[np.arange(args.steps) % len(training)]
    perplexities: dict[str, list[float]] = {}
    try:
        for name in dict.fromkeys(["bf16", *args.recipes]):
            tuner = Tuner(
                Decoder(checkpoint.config, RECIPES.get(name), skipped), args.learning_rate
            )
            variables = tuner.variables(checkpoint.params, training[0])
            perplexities[name] = [tuner.perplexity(variables, validation)]
            console.print(f"{name}: perplexity {perplexities[name][0]:.3f}")
            if args.steps:
                variables = tuner.train(
                    name, variables, batches, store, lambda x: console.print(f"  loss {x:.3f}")
                )
                perplexities[name].append(tuner.perplexity(variables, validation))
            if args.numerics and name in RECIPES and len(skipped) < layers:
                _save_numerics(tuner.model, variables, validation[0], args.numerics / name)
    except checkpoints.ResumeError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(checkpoints.INTERRUPTED, f"{store.advice()}\n")
    finally:
        # Whatever stopped a run, the finished ones are reported.
        if perplexities:
            console.print(_table(perplexities, args.steps))


def _save_numerics(model: Decoder, variables: Tree, window: Windows, stem: Path) -> None:
    report = nb.linen.report_numerics(loss, model, variables, window, jax.random.key(0))
    stem.with_suffix(".txt").write_text(f"{report}\n", encoding="utf-8")
    report.plot().savefig(stem.with_suffix(".png"))


def _table(perplexities: dict[str, list[float]], steps: int) -> Table:
    headers = ["perplexity", "vs bf16", *[f"after {steps} steps", "vs bf16"] * bool(steps)]
    table = Table("recipe", *(Column(text, justify="right") for text in headers), box=box.SIMPLE)
    for name, own in perplexities.items():
        # An interrupted run lacks its second figure.
        pairs = zip(own, perplexities["bf16"], strict=False)
        table.add_row(name, *(text for x, y in pairs for text in (f"{x:.3f}", f"{x / y - 1:+.2%}")))
    return table


def _number(kind: type[float], lowest: int, text: str) -> float:
    try:
        if lowest <= kind(text) < math.inf:
            return kind(text)
    except ValueError:
        pass
    noun = "an integer" if kind is int else "a finite number"
    raise argparse.ArgumentTypeError(f"{text} is not {noun} of at least {lowest}")


if __name__ == "__main__":
    main()
