"""MaxText's unchanged Llama and Mixtral, as NNX models and through its bridge to Linen."""

import os
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import narrowbit as nb
from closeness import assert_close, next_token_loss, text
from flax import nnx

TOKENS = text(512, length=128)
POSITIONS = np.broadcast_to(np.arange(128, dtype=np.int32), TOKENS.shape)
SMALL = (
    "hardware=cpu skip_jax_distributed_system=true run_name=test enable_checkpointing=false "
    "log_config=false attention=dot_product dtype=float32 per_device_batch_size=2 "
    "max_target_length=128 vocab_size=512 base_num_decoder_layers=2 base_emb_dim=256 "
    "base_mlp_dim=512 base_num_query_heads=4 base_num_kv_heads=4 head_dim=64 "
)
MIXTRAL = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=512 "
MODELS = {
    "llama": "decoder_block=llama2",
    "llama_unrolled": "decoder_block=llama2 scan_layers=false remat_policy=minimal",
    "mixtral_ragged": MIXTRAL + "sparse_matmul=true megablox=false",
    "mixtral_dense": MIXTRAL + "sparse_matmul=false",
}


def built(name, **options):
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    sys.modules.setdefault("tensorflow", None)  # MaxText does without it.
    import maxtext
    from maxtext.configs import pyconfig
    from maxtext.utils import model_creation_utils

    base = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
    config = pyconfig.initialize(["test", str(base), *(SMALL + MODELS[name]).split()])
    return config, model_creation_utils.from_config(config, **options)


def loss(call, tokens):
    logits = call(tokens, POSITIONS, np.ones_like(POSITIONS), enable_dropout=False)
    return next_token_loss(logits, tokens)


@pytest.mark.parametrize("name", MODELS)
def test_nnx(name):
    config, model = built(name, rngs=nnx.Rngs(0))
    quantized = nb.nnx.quantize_model(nnx.clone(model), nb.Float8CurrentScaling())

    def loss_of(model):
        graph, _, rest = nnx.split(model, nnx.Param, ...)
        return lambda params, tokens: loss(nnx.merge(graph, params, rest, copy=True), tokens)

    with jax.set_mesh(model.mesh), nn.logical_axis_rules(config.logical_axis_rules):
        assert_close(loss_of(quantized), loss_of(model), nnx.state(model, nnx.Param), TOKENS)


@pytest.mark.parametrize("name", ["llama", "mixtral_ragged"])
def test_linen(name):
    config, model = built(name)
    quantized = nb.linen.quantize_model(model, nb.DelayedScaling())
    rngs = dict.fromkeys(("params", "dropout", "aqt"), jax.random.key(0))

    def loss_of(model):
        def apply(params, *args, **kwargs):
            return model.apply({"params": params}, *args, **kwargs, rngs=rngs)

        return lambda params, tokens: loss(lambda *a, **k: apply(params, *a, **k), tokens)

    with jax.set_mesh(model.mesh), nn.logical_axis_rules(config.logical_axis_rules):
        params = jax.jit(quantized.init)(rngs, TOKENS, POSITIONS, POSITIONS)["params"]
        assert_close(loss_of(quantized), loss_of(model), params, TOKENS)
