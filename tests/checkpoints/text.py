"""The text-only families, with their published tensor names."""

from tests.checkpoints.family import Family
from tests.checkpoints.tokenizer import CHATML, CHATML_TOKENS, VOCAB_SIZE, write_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def add_llama(tensors, config, body="model", head="lm_head"):
    """Also adds what Qwen and Gemma have beside Llama's tensors, going by `model_type`."""
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    size = head_size(config)
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    is_gemma = kind.startswith("gemma")
    mean = 0.0 if is_gemma else 1.0
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
    tensors.normal(f"{body}.embed_tokens.weight", config["vocab_size"], width)
    for layer in (f"{body}.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            has_bias = bias or kind.startswith("qwen2")
            tensors.linear(f"{layer}.self_attn.{name}_proj", rows, width, bias=has_bias)
        tensors.linear(f"{layer}.self_attn.o_proj", width, queries, bias=bias)
        tensors.linear(f"{layer}.mlp.gate_proj", inner, width, bias=mlp_bias)
        tensors.linear(f"{layer}.mlp.up_proj", inner, width, bias=mlp_bias)
        tensors.linear(f"{layer}.mlp.down_proj", width, inner, bias=mlp_bias)
        for name in norms:
            tensors.norm(f"{layer}.{name}_layernorm", width, mean=mean)
        if is_gemma or kind == "qwen3":
            tensors.norm(f"{layer}.self_attn.q_norm", size, mean=mean)
            tensors.norm(f"{layer}.self_attn.k_norm", size, mean=mean)
    tensors.norm(f"{body}.norm", width, mean=mean)
    if not config["tie_word_embeddings"]:
        tensors.normal(f"{head}.weight", config["vocab_size"], width)


def write_chatml(folder, config):
    write_tokenizer(
        folder,
        CHATML_TOKENS,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )


def _family(architecture, model_type, **settings):
    config = {"architectures": [architecture], "model_type": model_type, **SIZES, **settings}
    return Family(config, add_llama, write_chatml)


LLAMA = _family("LlamaForCausalLM", "llama")
MISTRAL = _family("MistralForCausalLM", "mistral", sliding_window=24)
GRANITE = _family(
    "GraniteForCausalLM",
    "granite",
    embedding_multiplier=3.0,
    attention_multiplier=0.4,
    residual_multiplier=0.7,
    logits_scaling=1.5,
    tie_word_embeddings=True,
)
QWEN2 = _family("Qwen2ForCausalLM", "qwen2", sliding_window=8, use_sliding_window=False)
QWEN3 = _family("Qwen3ForCausalLM", "qwen3", head_dim=32)
