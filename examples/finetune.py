"""Loads a pretrained Llama-family model into narrowbit's layers, and fine-tunes it on a text.

Each run reports the perplexity on the start of the text, before and after a few steps on the rest.
By default all weights train, in bf16 and in each recipe. With --base or --lora-rank, or from a
quantized checkpoint, the weights are frozen and low-rank adapters (LoRA) train beside them.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from tokenizers import Tokenizer

import checkpoints
import narrowbit as nb
import pretrained
import texts
from decoder import Decoder, skipped_layers
from train import RECIPES
from tuning import Tree, Tuner, Windows, loss

DEFAULT_RANK = 8
FULL_RATE, ADAPTER_RATE = 5e-5, 5e-4


class Run(NamedTuple):
    name: str
    base: str | None  # the format of the frozen weights, if they are frozen
    recipe: nb.Recipe | None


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
        "--recipes", nargs="*", choices=RECIPES, help="default: all; with frozen weights, none"
    )
    parser.add_argument(
        "--base",
        nargs="+",
        choices=pretrained.BASES,
        help="freeze the weights in each of these formats; 'stored' is the checkpoint's own",
    )
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        metavar="PATTERN",
        help="layers to leave in bf16, as '*/mlp' or layers_0; for --base, also embed or lm_head",
    )
    parser.add_argument(
        "--numerics", type=Path, metavar="FOLDER", help="write each recipe's numerics report here"
    )
    parser.add_argument("--generate", metavar="PROMPT", help="continue this text after each run")
    parser.add_argument(
        "--export", type=Path, metavar="FOLDER", help="write each run's model here, for serving"
    )
    parser.add_argument(
        "--export-format",
        choices=pretrained.EXPORTS,
        default=pretrained.EXPORTS[0],
        help="of its linear layers (default: %(default)s)",
    )
    checkpoints.add_flags(parser, every=100)
    parser.add_argument(
        "--lora-rank",
        type=partial(_number, int, 1),
        metavar="N",
        help=f"the adapters' rank (default: {DEFAULT_RANK})",
    )
    parser.add_argument(
        "--learning-rate",
        type=partial(_number, float, 0),
        metavar="N",
        help=f"AdamW's (default: {FULL_RATE}; for adapters, {ADAPTER_RATE})",
    )
    for flag, default, lowest, text in (
        ("--sequence", 256, 1, "tokens in a window"),
        ("--validation-windows", 16, 1, "windows that the perplexity is measured on"),
        ("--steps", 8, 0, "training steps, of one window each"),
        ("--new-tokens", 32, 1, "the most tokens to generate"),
    ):
        kind = partial(_number, int, lowest)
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
        _fill_defaults(args, checkpoint)
        runs = _runs(args.base, args.recipes)
        prompt = _prompt(args.generate, checkpoint.tokenizer)
        _prepare_folders(args, runs)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    validation, training = windows[:held_out], windows[held_out:]

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    layers = 2 * checkpoint.config.layers
    quantized = layers - len(skipped - {"embed", "lm_head"})
    console.print(
        f"{args.model} on {jax.devices()[0].device_kind}: {quantized} of {layers} "
        f"layers quantized; perplexity of {validation[:, 1:].size:,} tokens"
    )
    names = "model", "skip", "sequence", "validation_windows", "steps", "learning_rate", "lora_rank"
    settings = {name: getattr(args, name) for name in names}
    settings["text"] = checkpoints.digest(text.encode())
    store = checkpoints.Store(args.checkpoints, args.save_every, settings)
    batches = training[np.arange(args.steps) % len(training)]
    perplexities: dict[str, list[float]] = {}

    def perform(name: str, base: str | None, recipe: nb.Recipe | None) -> None:
        model = Decoder(checkpoint.config, recipe, skipped, lora_rank=args.lora_rank)
        tuner = Tuner(model, args.learning_rate)
        variables = tuner.variables(
            checkpoint.as_base(base, skipped) if base else checkpoint.params, training[0]
        )
        perplexities[name] = [tuner.perplexity(variables, validation)]
        size = f", {_bytes(variables.frozen) / 2**20:,.1f} MiB of frozen weights" if base else ""
        console.print(f"{name}: perplexity {perplexities[name][0]:.3f}{size}")
        if args.steps:
            variables = tuner.train(
                name, variables, batches, store, lambda x: console.print(f"  loss {x:.3f}")
            )
            perplexities[name].append(tuner.perplexity(variables, validation))
        if args.export:
            checkpoint.export(args.export / name, variables.whole, args.export_format)
        if prompt:
            tokens = tuner.generate(variables, prompt, args.new_tokens, checkpoint.end_tokens)
            console.print(f"  {checkpoint.tokenizer.decode([*prompt, *tokens])}")
        if args.numerics and recipe and quantized:
            _save_numerics(model, variables.whole, validation[0], args.numerics / name)

    try:
        for run in runs:
            perform(*run)
    except (OSError, checkpoints.ResumeError, pretrained.CheckpointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(checkpoints.INTERRUPTED, f"{store.advice()}\n")
    finally:
        # Whatever stopped a run, the finished ones are reported.
        if perplexities:
            console.print(_table(perplexities, args.steps))


def _fill_defaults(args: argparse.Namespace, checkpoint: pretrained.Checkpoint) -> None:
    """Those that depend on whether the weights are frozen."""
    if args.base or args.lora_rank or checkpoint.is_quantized:
        args.base = args.base or ["stored"]
        args.lora_rank = args.lora_rank or DEFAULT_RANK
    if args.recipes is None:
        args.recipes = [] if args.base else list(RECIPES)
    if args.learning_rate is None:
        args.learning_rate = ADAPTER_RATE if args.base else FULL_RATE
    if args.base and args.numerics:
        raise ValueError("--numerics reports on casts of the weights, but they are frozen")


def _runs(bases: list[str] | None, recipes: list[str]) -> list[Run]:
    runs = []
    for base in bases or (None,):
        runs.append(Run(base or "bf16", base, None))
        runs += [Run(f"{base}+{x}" if base else x, base, RECIPES[x]) for x in recipes]
    return list({run.name: run for run in runs}.values())


def _prompt(text: str | None, tokenizer: Tokenizer) -> list[int]:
    tokens: list[int] = [] if text is None else tokenizer.encode(text).ids
    if text is not None and not tokens:
        raise ValueError(f"--generate is {text!r}, which has no tokens; give the start of a text")
    return tokens


def _prepare_folders(args: argparse.Namespace, runs: list[Run]) -> None:
    """Finds before any training what would keep its results from being written."""
    for folder in filter(None, (args.numerics, args.export)):
        folder.mkdir(parents=True, exist_ok=True)
    for run in runs if args.export else ():
        folder = args.export / run.name
        # A resumed run may have been exported before, and is exported again.
        is_resumed = args.checkpoints and (args.checkpoints / run.name).exists()
        if not is_resumed and folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty; remove it, or name another in --export")


def _bytes(tree: Tree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _save_numerics(model: Decoder, variables: Tree, window: Windows, stem: Path) -> None:
    report = nb.linen.report_numerics(loss, model, variables, window, jax.random.key(0))
    stem.with_suffix(".txt").write_text(f"{report}\n", encoding="utf-8")
    report.plot().savefig(stem.with_suffix(".png"))


def _table(perplexities: dict[str, list[float]], steps: int) -> Table:
    first = next(iter(perplexities))
    headers = ["perplexity", f"vs {first}", *[f"after {steps} steps", f"vs {first}"] * bool(steps)]
    table = Table("run", *(Column(text, justify="right") for text in headers), box=box.SIMPLE)
    for name, own in perplexities.items():
        # An interrupted run lacks its second figure.
        pairs = zip(own, perplexities[first], strict=False)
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
