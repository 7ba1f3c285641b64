"""examples/finetune.py, on a tiny checkpoint that is written here."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from frozen_support import frozen_paths
from support import BF16, normal

safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune.py"
WORDS = ["<s>", "?", *"abcdefghijklmn"]
TEXT = "a b c d e f g h\n" * 9
WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD_WIDTH = 32, 48, 4, 2, 8
SETTINGS = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100.0,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("finetune")


def weights(settings):
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "self_attn.q_proj.weight": (HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.k_proj.weight": (KEY_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.v_proj.weight": (KEY_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, HEADS * HEAD_WIDTH),
        "post_attention_layernorm.weight": (WIDTH,),
        "mlp.gate_proj.weight": (HIDDEN, WIDTH),
        "mlp.up_proj.weight": (HIDDEN, WIDTH),
        "mlp.down_proj.weight": (WIDTH, HIDDEN),
    }
    if settings["model_type"] == "qwen2":
        layer |= {
            f"self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj.weight"][:1] for x in "qkv"
        }
    if settings["model_type"] == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (HEAD_WIDTH,) for x in "qk"}
    if settings.get("attention_bias") and settings.get("mlp_bias"):
        layer |= {f"{x[:-6]}bias": shape[:1] for x, shape in layer.items() if "_proj" in x}
    shapes = {"model.embed_tokens.weight": (len(WORDS), WIDTH), "model.norm.weight": (WIDTH,)}
    for index in range(settings["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = len(WORDS), WIDTH
    return {
        name: normal(*shape, dtype=BF16, seed=seed, scale=0.2 if len(shape) > 1 else 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write_checkpoint(folder, settings=SETTINGS, shards=1):
    (folder / "config.json").write_text(json.dumps(settings))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(TEXT, encoding="utf-8-sig")

    tensors = weights(settings)
    files = {name: f"model{i % shards or ''}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        safetensors.save_file(part, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def oracle_logits(settings, tokens, slowdown=1, windows=(None, None), amplitude=1):
    """In float64, a token and a head at a time, with the rotation as a complex product."""
    tensors = {name: x.astype(np.float64) for name, x in weights(settings).items()}

    def norm(name, x):
        mean_square = np.mean(x * x, -1, keepdims=True)
        return tensors[f"{name}.weight"] * x / np.sqrt(mean_square + settings["rms_norm_eps"])

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def turned(heads):
        half = HEAD_WIDTH // 2
        speeds = settings["rope_theta"] ** (-np.arange(half) / half) / slowdown
        turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * speeds)
        return (heads[..., :half] + 1j * heads[..., half:]) * turns * amplitude

    x = tensors["model.embed_tokens.weight"][tokens]
    for index in range(settings["num_hidden_layers"]):
        layer, window = f"model.layers.{index}", windows[index] or len(tokens)
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{name}_proj", h).reshape(len(tokens), -1, HEAD_WIDTH)
            for name in "qkv"
        )
        if settings["model_type"] == "qwen3":
            q, k = norm(f"{layer}.self_attn.q_norm", q), norm(f"{layer}.self_attn.k_norm", k)
        q, k, mixed = turned(q), turned(k), np.zeros((len(tokens), HEADS, HEAD_WIDTH))
        for token, head in np.ndindex(mixed.shape[:2]):
            first = max(0, token + 1 - window)
            seen = slice(first, token + 1), head * KEY_HEADS // HEADS
            scores = np.exp((k[seen].conj() @ q[token, head]).real / np.sqrt(HEAD_WIDTH))
            mixed[token, head] = scores @ v[seen] / scores.sum()
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.reshape(len(tokens), -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(f"{layer}.mlp.{name}_proj", h) for name in ("gate", "up"))
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear(
        "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens", norm("model.norm", x)
    )


TWO_LAYERS = {"num_hidden_layers": 2, "sliding_window": 3}
MODELS = {
    # In 32 tokens the four pairs turn 5.09, 1.6105, 0.51 and 0.16 times.
    "llama": (
        {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
        {"slowdown": [1, 1 / (1 / 8 + 0.6105 / 3 * 7 / 8), 8, 8]},
    ),
    "mistral": (
        {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}
        | TWO_LAYERS,
        {"windows": (3, None)},
    ),
    "qwen2": (
        {
            "model_type": "qwen2",
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2},
            "use_sliding_window": True,
            "max_window_layers": 1,
        }
        | TWO_LAYERS,
        {"slowdown": 2, "windows": (None, 3)},
    ),
    # The blend runs from pair 0 to pair 2, the first with less than one turn.
    "qwen3": (
        {"model_type": "qwen3", "head_dim": HEAD_WIDTH, "rope_scaling": YARN},
        {"slowdown": [1, 1 / (1 / 2 + 1 / 8), 4, 4], "amplitude": 1 + np.log(4) / 10},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_an_independent_forward_pass(finetune, tmp_path, name):
    changes, meaning = MODELS[name]
    settings, tokens = SETTINGS | changes, np.arange(12) * 7 % len(WORDS)
    write_checkpoint(tmp_path, settings, shards=2)

    checkpoint = finetune.pretrained.load(str(tmp_path))
    model = finetune.Decoder(checkpoint.config, dtype=jnp.float32)
    with jax.default_matmul_precision("highest"):
        output = jax.jit(model.apply)({"params": checkpoint.params}, tokens[None])

    hidden, head = jax.device_get(output)
    logits = hidden[0] @ head.T
    np.testing.assert_allclose(logits, oracle_logits(settings, tokens, **meaning), atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 3}, None),
        ({"bos_token_id": 0, "torch_dtype": "bfloat16", "rope_interleaved": False}, None),
    ],
)
def test_the_window_is_that_of_transformers(finetune, changes, window):
    config = finetune.pretrained.llama_config.parse(SETTINGS | changes)
    assert (config.window, config.unwindowed) == (window, ())


def loaded(finetune, folder, changes, tensors):
    write_checkpoint(folder, SETTINGS | changes)
    safetensors.save_file(weights(SETTINGS) | tensors, folder / "model.safetensors")
    return finetune.pretrained.load(str(folder))


def test_a_stored_head_stays_tied_only_if_it_equals_the_embedding(finetune, tmp_path):
    tied, stored = {"tie_word_embeddings": True}, weights(SETTINGS)
    equal = {"lm_head.weight": stored["model.embed_tokens.weight"]}
    assert loaded(finetune, tmp_path, tied, equal).config.tied_head

    checkpoint = loaded(finetune, tmp_path, tied, {})
    assert not checkpoint.config.tied_head
    head = checkpoint.params["lm_head"]["embedding"]
    np.testing.assert_array_equal(head, stored["lm_head.weight"])


def test_a_tied_embedding_may_be_stored_as_the_head(finetune, tmp_path):
    write_checkpoint(tmp_path, SETTINGS | {"tie_word_embeddings": True})
    stored = weights(SETTINGS)
    del stored["model.embed_tokens.weight"]
    safetensors.save_file(stored, tmp_path / "model.safetensors")

    checkpoint = finetune.pretrained.load(str(tmp_path))

    assert checkpoint.config.tied_head
    embedding = checkpoint.params["embed"]["embedding"]
    np.testing.assert_array_equal(embedding, stored["lm_head.weight"])


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, np.float16])
def test_narrow_weights_load_with_their_values(finetune, tmp_path, dtype):
    head = weights(SETTINGS)["lm_head.weight"].astype(np.float32).astype(dtype)
    params = loaded(finetune, tmp_path, {}, {"lm_head.weight": head}).params
    np.testing.assert_array_equal(params["lm_head"]["embedding"], head.astype(np.float32))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"lm_head.weight": np.ones((len(WORDS), WIDTH), np.int8)}, "is of type int8"),
        ({"lm_head.weight_scale": np.ones(1, np.float32)}, "holds lm_head.weight_scale, for which"),
    ],
)
def test_weights_that_need_scales_are_refused(finetune, tmp_path, tensors, message):
    with pytest.raises(finetune.pretrained.CheckpointError, match=message):
        loaded(finetune, tmp_path, {}, tensors)


def arguments(folder):
    return [
        str(folder / "text.txt"),
        f"--model={folder}",
        "--sequence=16",
        "--validation-windows=2",
    ]


def test_the_perplexity_is_right_and_falls(tmp_path):
    write_checkpoint(tmp_path)
    options = "--recipes=delayed", "--learning-rate=0.01", "--skip", "*/attention"

    lines = subprocess.check_output(
        [sys.executable, SCRIPT, *arguments(tmp_path), *options, f"--numerics={tmp_path}/reports"],
        text=True,
    ).splitlines()

    assert "1 of 2 layers quantized; perplexity of 32 tokens" in lines[0]
    rows = {row[0]: row[1::2] for row in map(str.split, lines) if row}
    (before, after), (quantized, tuned) = (map(float, rows[name]) for name in ("bf16", "delayed"))
    window = np.array([0, *map(WORDS.index, TEXT.split()[:16])])
    logits = oracle_logits(SETTINGS, window[:-1])
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(16), window[1:]]
    assert before == pytest.approx(np.exp(losses.mean()), rel=0.02)
    assert before != quantized == pytest.approx(before, rel=0.1)
    assert max(after, tuned) < before / 4
    assert "layers_0/mlp/down" in (tmp_path / "reports" / "delayed.txt").read_text()
    assert (tmp_path / "reports" / "delayed.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_shows_what_it_has_and_resumes(finetune, tmp_path, capsys, monkeypatch):
    write_checkpoint(tmp_path)
    command = [*arguments(tmp_path), "--steps=3", "--learning-rate=0.01", "--recipes"]
    saving = [*command, f"--checkpoints={tmp_path}/runs", "--save-every=2"]
    save = finetune.checkpoints.Store.save

    def save_and_interrupt(*args):
        save(*args)
        raise KeyboardInterrupt

    def lines():
        return [line.split() for line in capsys.readouterr().out.splitlines() if line.strip()]

    finetune.main(command)
    whole = lines()
    with monkeypatch.context() as patch:
        patch.setattr(finetune.checkpoints.Store, "save", save_and_interrupt)
        with pytest.raises(SystemExit, match="130"):
            finetune.main(saving)
    assert lines()[-1] == whole[-1][:3]
    finetune.main(saving)
    # It skips the two steps that were saved.
    assert lines() == whole[:2] + whole[4:]


def test_a_pattern_to_skip_covers_a_block_and_must_match(finetune):
    skipped = finetune.skipped_layers(["layers_1", "*/mlp"], 2)
    assert skipped == {"layers_0/mlp", "layers_1/attention", "layers_1/mlp"}
    with pytest.raises(ValueError, match="matches no layer; the paths run from layers_0/attention"):
        finetune.skipped_layers(["*/down_proj"], 2)


def config(**changes):
    return json.dumps(SETTINGS | changes).encode()


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("text.txt", b"a b c", "has 3 tokens, but 3 windows take 48"),
        ("text.txt", bytes(range(128, 256)), "is not text in utf_8 or"),
        ("text.txt", TEXT.encode("utf-16-le"), "holds zero bytes"),
        ("config.json", b"{", "as a JSON object"),
        ("config.json", b"{}", "lacks 'model_type'"),
        ("config.json", config(model_type="gpt2"), 'model_type is "gpt2"'),
        ("config.json", config(rope_scaling={"type": "dynamic"}), 'rope_type is "dynamic"'),
        ("config.json", config(rope_scaling=YARN | {"mscale": 2}), "mscale is 2"),
        ("config.json", config(rope_scaling=LLAMA3 | {"low_freq_factor": 4}), "pass less than"),
        ("config.json", config(num_key_value_heads=3), "num_key_value_heads is 3; use a divisor"),
        ("config.json", config(head_dim=7), "head_dim is 7; use an even number"),
        ("config.json", config(rope_parameters={"full_attention": {}}), "full_attention is {}"),
        ("config.json", config(partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("config.json", config(is_causal=False), "is_causal is false"),
        ("config.json", config(attention_dropout=0.1), "attention_dropout is 0.1"),
        ("config.json", config(logits_scaling=8), "logits_scaling is 8, which is not applied"),
        ("config.json", config(architectures=["LlamaModel"]), 'architecture is "LlamaModel"'),
        ("config.json", config(sliding_window=3), "sliding_window is 3"),
        ("config.json", config(layer_types=["sliding_attention"]), "no sliding_window is in use"),
        ("config.json", config(layer_types=["linear_attention"]), 'is "linear_attention"'),
        ("config.json", config(layer_types=[]), "give one for each of 1 layers"),
        ("config.json", config(tie_word_embeddings="false"), 'tie_word_embeddings is "false"'),
        ("config.json", config(intermediate_size=40), "has shape (32, 48), but config.json asks"),
        ("config.json", config(num_hidden_layers=2), "layers.1.input_layernorm.weight is missing"),
        ("config.json", config(), "_proj.bias, for which config.json has no place"),
        ("config.json", config(hidden_size="32"), 'hidden_size is "32"; use a positive integer'),
        ("config.json", config(rms_norm_eps=np.nan), "rms_norm_eps is NaN"),
        ("config.json", config(vocab_size=8), "has 16 tokens, but the model only 8"),
        ("tokenizer.json", b"{}", "is not a tokenizer"),
        ("model.safetensors", b"version https://git-lfs", "cannot read the weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(finetune, tmp_path, capsys, file, contents, message):
    write_checkpoint(tmp_path, SETTINGS | {"model_type": "qwen2"})
    (tmp_path / file).write_bytes(contents)
    with pytest.raises(SystemExit, match="2"):
        finetune.main(arguments(tmp_path))
    assert message in capsys.readouterr().err


def test_adapters_train_over_a_4_bit_base_and_the_export_loads_frozen(finetune, tmp_path, capsys):
    write_checkpoint(tmp_path, SETTINGS | {"tie_word_embeddings": True, "eos_token_id": 7})
    options = ["--base=nvfp4", "--steps=30", "--learning-rate=0.02", "--lora-rank=4"]

    finetune.main([*arguments(tmp_path), *options, "--generate=a b", f"--export={tmp_path}/out"])

    lines = capsys.readouterr().out.splitlines()
    (row,) = (line.split() for line in lines if line.split()[:1] == ["nvfp4"])
    assert float(row[3]) < float(row[1]) / 4
    # It has learned the text, and stops at the token that ends one.
    assert "  <s> a b c d e" in lines

    checkpoint = finetune.pretrained.load(f"{tmp_path}/out/nvfp4")
    params = checkpoint.as_base("stored")
    assert params["layers_0"]["attention"]["qkv_kernel"].format == "row_e4m3"
    tuner = finetune.Tuner(finetune.Decoder(checkpoint.config, lora_rank=1), 0)
    windows = finetune.cut_windows(TEXT, checkpoint.tokenizer, 16, 2)[:2]
    served = tuner.perplexity(tuner.variables(params, windows[0]), windows)
    assert served == pytest.approx(float(row[3]), rel=0.05)


def test_each_parameter_goes_back_to_the_tensors_it_came_from(finetune, tmp_path):
    settings = SETTINGS | MODELS["llama"][0]
    write_checkpoint(tmp_path, settings)
    checkpoint = finetune.pretrained.load(str(tmp_path))

    checkpoint.export(tmp_path / "out", {"params": checkpoint.params}, "bf16")

    exported = safetensors.load_file(tmp_path / "out" / "model.safetensors")
    np.testing.assert_equal(exported, weights(settings))


def test_a_base_leaves_only_the_skipped_matrices_in_bf16(finetune, tmp_path):
    write_checkpoint(tmp_path)
    skipped = finetune.skipped_layers(["*/mlp", "lm_head"], 1)
    params = finetune.pretrained.load(str(tmp_path)).as_base("nvfp4", skipped)
    assert frozen_paths(params) == [
        "embed/embedding",
        "layers_0/attention/out_kernel",
        "layers_0/attention/qkv_kernel",
    ]
    assert (
        params["lm_head"]["embedding"].dtype == params["layers_0"]["mlp"]["up_kernel"].dtype == BF16
    )


def test_no_part_of_a_base_stays_on_the_device_while_the_rest_is_cast(
    finetune, tmp_path, monkeypatch
):
    """It would split the GPU's free memory, and the head would then take more than its size."""
    write_checkpoint(tmp_path)
    checkpoint = finetune.pretrained.load(str(tmp_path))
    device_put = Mock(wraps=jax.device_put)
    monkeypatch.setattr(jax, "device_put", device_put)

    params = checkpoint.as_base("nvfp4", finetune.skipped_layers(["*/mlp"], 1))

    (moved,) = device_put.call_args.args
    assert "refined" in params["lm_head"]
    assert jax.tree.structure(moved) == jax.tree.structure(params)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(moved))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--base=nvfp4 --numerics=reports", "but they are frozen"),
        ("--recipes --export=.", "bf16 is not empty"),
    ],
)
def test_options_that_cannot_work_are_refused_before_training(
    finetune, tmp_path, capsys, monkeypatch, options, message
):
    (tmp_path / "bf16").mkdir()
    write_checkpoint(tmp_path / "bf16")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        finetune.main([*arguments(tmp_path / "bf16"), *options.split()])
    assert message in capsys.readouterr().err


def test_a_quantized_head_refines_the_columns_of_large_inputs(finetune):
    vocabulary, head = finetune.pretrained.vocabulary, normal(40, 128, dtype=np.float32)
    scale = np.where(np.arange(128) % 10 == 3, 30, 1).astype(np.float32)
    x = normal(8, 128, dtype=np.float32, seed=1) * scale

    @jax.jit
    def results(head, x):
        table = vocabulary.quantize_head(head, scale, "fp8_e4m3")
        plain = nb.quantize(head, "fp8_e4m3").dequantize()
        return table.inputs(x), table.embedding.dequantize(), table.rows(jnp.arange(40)), plain

    inputs, widened, rows, plain = jax.device_get(results(head, x))
    np.testing.assert_allclose(inputs @ widened.T, x @ rows.T, atol=1e-3)
    assert np.linalg.norm(x @ (rows - head).T) < np.linalg.norm(x @ (plain - head).T) / 5
