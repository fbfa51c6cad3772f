"""The models' sizes, for contenders that import different frameworks."""

SMALL = {  # 608 million parameters
    "vocab_size": 32000,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 18,
    "num_attention_heads": 12,
}
LARGE = {  # Llama 3 70B
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
MATRICES = ["*proj.weight", "*embed_tokens.weight", "lm_head.weight"]


def matrix_shapes():
    """The small model's matrices, which hold all but 0.01% of it."""
    vocabulary, hidden, inner, layers, _ = SMALL.values()
    layer = [(hidden, hidden)] * 4 + [(inner, hidden)] * 2 + [(hidden, inner)]
    return [(vocabulary, hidden)] * 2 + layer * layers
