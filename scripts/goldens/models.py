"""A tiny checkpoint for each family, head and config branch."""

import copy
import json
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from goldens import outputs
from goldens.outputs import SEQ2SEQ

Settings = dict[str, Any]

# All sizes differ, so that a swapped axis cannot pass.
WIDTH, HEADS, INNER, LAYERS, POSITIONS = 24, 4, 20, 2, 142
BERT: Settings = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": POSITIONS,
}
ROBERTA = BERT | {"type_vocab_size": 1}
LLAMA = BERT | {"num_key_value_heads": 2, "tie_word_embeddings": True}
T5: Settings = {"d_model": WIDTH, "d_kv": 5, "d_ff": INNER + 8, "num_heads": 3, "decoder_start_token_id": 0}
T5 |= {"num_layers": LAYERS, "num_decoder_layers": 1}
BART: Settings = {"d_model": WIDTH, "max_position_embeddings": POSITIONS, "encoder_layers": 1, "decoder_layers": 2}
BART |= {"encoder_attention_heads": HEADS, "decoder_attention_heads": 3, "encoder_ffn_dim": 20, "decoder_ffn_dim": 14}
GEMMA = LLAMA | {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 6}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
DEBERTA = BERT | {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
DEBERTA |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}

FEATURES, CLASSES, TAGS = "feature-extraction", "text-classification", "token-classification"
MASKS, ANSWERS, CHOICES = "fill-mask", "question-answering", "multiple-choice"
CAUSAL = "text-generation-with-past"
ENCODER = [CLASSES, FEATURES, MASKS, TAGS, ANSWERS, CHOICES]
DECODER = [CAUSAL, FEATURES, CLASSES]

# The first task's checkpoint goes to models/ with the tokenizer, and the others go to variants/.
FAMILIES: dict[str, tuple[Settings, list[str]]] = {
    "bert": (BERT, [*ENCODER, "next-sentence-prediction"]),
    "distilbert": (BERT | {"hidden_dim": INNER}, ENCODER),
    "roberta": (ROBERTA, ENCODER),
    "xlm-roberta": (ROBERTA, ENCODER),
    "camembert": (ROBERTA, ENCODER),
    "albert": (BERT | {"embedding_size": 10}, ENCODER),
    "electra": (BERT | {"embedding_size": 10}, ENCODER),
    "mpnet": (BERT, ENCODER),
    "deberta-v2": (DEBERTA, ENCODER),
    "modernbert": (BERT | {"local_attention": 8}, ENCODER),
    "nomic_bert": (BERT, [CLASSES, FEATURES, MASKS, TAGS]),
    "gte": (BERT, [CLASSES, FEATURES, MASKS, TAGS]),
    "xlnet": (
        {"d_model": WIDTH, "n_head": HEADS, "d_inner": INNER, "n_layer": LAYERS},
        [CLASSES, FEATURES, "text-generation", TAGS, ANSWERS, CHOICES],
    ),
    "gpt2": (
        {"n_embd": WIDTH, "n_head": HEADS, "n_inner": INNER, "n_layer": LAYERS, "n_positions": POSITIONS},
        [*DECODER, TAGS],
    ),
    "llama": (LLAMA, DECODER),
    "mistral": (LLAMA | {"sliding_window": 5}, DECODER),
    "qwen2": (LLAMA, DECODER),
    "qwen3": (LLAMA | {"head_dim": 8}, DECODER),
    "smollm3": (LLAMA | {"no_rope_layer_interval": 2}, DECODER),
    "phi3": (LLAMA | {"original_max_position_embeddings": POSITIONS}, DECODER),
    "gemma3_text": (GEMMA, DECODER),
    "bart": (BART, [SEQ2SEQ, FEATURES, CLASSES, ANSWERS]),
    "mbart": (BART | {"decoder_start_token_id": 2}, [SEQ2SEQ, FEATURES, CLASSES, ANSWERS]),
    "marian": (BART | {"decoder_start_token_id": 2, "scale_embedding": True}, [SEQ2SEQ, FEATURES]),
    "m2m_100": (BART, [SEQ2SEQ, FEATURES]),
    "t5": (T5, [SEQ2SEQ, FEATURES]),
    "mt5": (T5, [SEQ2SEQ, FEATURES]),
}


def rope(kind: str, **settings: Any) -> Settings:
    return {"head_dim": 12, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


TRAINED: Settings = {"original_max_position_embeddings": 32}
LONG: Settings = {"short_factor": [1.0, 1.1, 1.3, 1.4, 1.7, 2.0], "long_factor": [1.5, 2.0, 3.0, 3.5, 4.0, 7.0]}
PARTIAL: Settings = {"hidden_size": 16 * HEADS, "rope_parameters": {"rope_type": "longrope", **LONG}, **TRAINED}
PARTIAL["rope_parameters"] |= {"rope_theta": 500.0, "partial_rotary_factor": 0.75}
BY_LAYER_TYPE: Settings = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
BY_LAYER_TYPE |= {"full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0}}
# family, name, task, config
BRANCHES: list[tuple[str, str, str, Settings]] = [
    ("bert", "tanh-gelu", CLASSES, {"hidden_act": "gelu_fast", "layer_norm_eps": 1e-2, "num_labels": 1}),
    ("bert", "quick-gelu", CLASSES, {"hidden_act": "quick_gelu", "problem_type": "multi_label_classification"}),
    ("bert", "untied", MASKS, {"hidden_act": "relu", "tie_word_embeddings": False}),
    ("bert", "leaky-relu", CLASSES, {"hidden_act": "leaky_relu"}),
    ("albert", "groups", CLASSES, {"num_hidden_layers": 3, "num_hidden_groups": 2, "inner_group_num": 2}),
    ("electra", "equal-widths", CLASSES, {"embedding_size": WIDTH, "hidden_act": "silu"}),
    ("deberta-v2", "convolution", TAGS, {"conv_kernel_size": 3, "conv_act": "gelu", "max_relative_positions": 40}),
    ("deberta-v2", "own-projections", TAGS, {"share_att_key": False, "position_buckets": -1, "norm_rel_ebd": "none"}),
    ("deberta-v2", "past-its-positions", FEATURES, {"max_position_embeddings": 24}),
    ("deberta-v2", "always-tied", MASKS, {"legacy": False, "tie_word_embeddings": False}),
    ("deberta-v2", "one-term", MASKS, {"pos_att_type": ["c2p"], "legacy": False}),
    (
        "deberta-v2",
        "absolute",
        MASKS,
        {"relative_attention": False, "position_biased_input": True, "type_vocab_size": 2, "embedding_size": 10},
    ),
    ("modernbert", "mean", CLASSES, {"classifier_pooling": "mean", "global_attn_every_n_layers": 1}),
    (
        "modernbert",
        "biases",
        MASKS,
        dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    ),
    ("xlnet", "clamped", CLASSES, {"clamp_len": 6, "ff_activation": "relu", "summary_type": "first"}),
    ("xlnet", "mean", CLASSES, {"summary_type": "mean", "summary_use_proj": False, "summary_activation": "relu"}),
    ("gpt2", "untied", CAUSAL, {"n_inner": None, "activation_function": "gelu", "tie_word_embeddings": False}),
    ("gpt2", "scaling", CLASSES, {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", "bidirectional", FEATURES, {"is_causal": False}),
    ("mistral", "bidirectional", FEATURES, {"is_causal": False}),
    ("llama", "biases", CAUSAL, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("llama", "linear-rope", FEATURES, rope("linear") | {"num_key_value_heads": HEADS}),
    ("llama", "llama3-rope", FEATURES, rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    ("qwen2", "yarn", FEATURES, rope("yarn", **TRAINED)),
    ("qwen2", "yarn-zeros", FEATURES, rope("yarn", beta_fast=0, beta_slow=0, mscale=0, truncate=None, **TRAINED)),
    ("qwen3", "yarn-tuned", FEATURES, rope("yarn", beta_fast=4.0, truncate=False, attention_factor=1.3, **TRAINED)),
    ("qwen2", "window", CAUSAL, {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("llama", "longrope", FEATURES, rope("longrope", **LONG, **TRAINED)),
    ("phi3", "partial-longrope", FEATURES, PARTIAL),
    ("phi3", "partial-window", CAUSAL, {"head_dim": 8, "partial_rotary_factor": 0.5, "sliding_window": 5}),
    ("smollm3", "window", CAUSAL, {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5}),
    ("smollm3", "biases", FEATURES, {"attention_bias": True, "mlp_bias": True}),
    ("gemma3_text", "capped", CAUSAL, {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5}),
    ("gemma3_text", "bidirectional", FEATURES, {"use_bidirectional_attention": True, "attention_bias": True}),
    ("gemma3_text", "scaled-rope", FEATURES, {"rope_parameters": BY_LAYER_TYPE}),
    ("nomic_bert", "native-names", MASKS, rope("linear") | {"hidden_act": "gelu"}),
    ("gte", "native-names", MASKS, rope("linear") | {"type_vocab_size": 0}),
    ("bart", "scaled", SEQ2SEQ, {"scale_embedding": True, "activation_function": "relu"}),
    ("bart", "bidirectional", FEATURES, {"is_causal": False}),
    ("t5", "stated-gate", FEATURES, {"is_gated_act": True, "dense_act_fn": "silu"}),
    ("t5", "flan", SEQ2SEQ, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("t5", "buckets", SEQ2SEQ, {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 50}),
]
CLASSES_OF = {
    FEATURES: hf.AutoModel,
    MASKS: hf.AutoModelForMaskedLM,
    CLASSES: hf.AutoModelForSequenceClassification,
    TAGS: hf.AutoModelForTokenClassification,
    ANSWERS: hf.AutoModelForQuestionAnswering,
    CHOICES: hf.AutoModelForMultipleChoice,
    "next-sentence-prediction": hf.AutoModelForNextSentencePrediction,
    "text-generation": hf.AutoModelForCausalLM,
    CAUSAL: hf.AutoModelForCausalLM,
    SEQ2SEQ: hf.AutoModelForSeq2SeqLM,
}
LABELS = {CLASSES: ["bad", "fair", "good"], TAGS: ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]}


def randomize(module: Any, seed: str) -> Any:
    """Fresh weights have zero biases and flat attention, which hides most mistakes. The values fit fp16."""
    torch.manual_seed(zlib.crc32(seed.encode()))
    buffers = [(name, value) for name, value in module.named_buffers() if name == "final_logits_bias"]
    with torch.no_grad():
        for name, weight in [*module.named_parameters(), *buffers]:
            # Marian computes its sinusoids.
            if not weight.requires_grad and "embed_positions" in name:
                continue
            is_gain = weight.dim() == 1 and name.endswith("weight")
            weight.copy_((torch.randn_like(weight) * WIDTH**-0.5 + is_gain).half())
    return module.eval()


def build(family: str, task: str, settings: Settings, seed: str) -> Any:
    if task in LABELS and "num_labels" not in settings:
        settings = settings | {"id2label": dict(enumerate(LABELS[task]))}
    config = hf.AutoConfig.for_model(family, **copy.deepcopy(settings))
    is_encoder_alone = family in ("t5", "mt5") and task == FEATURES
    model_class = hf.AutoModelForTextEncoding if is_encoder_alone else CLASSES_OF[task]
    model = model_class.from_config(config, attn_implementation="eager")
    if family == "mt5" and task == SEQ2SEQ:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    if family == "marian" and task == FEATURES:
        # This class does save its sinusoids, so they must fit fp16 too.
        model.half().float()
    return randomize(model, seed)


def write_family(family: str, tokenizer: Any, home: Path, variants: Path) -> None:
    settings, tasks = FAMILIES[family]
    settings = settings | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id or 0}
    settings |= {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
    own = [(name, task, changes) for owner, name, task, changes in BRANCHES if owner == family]
    for name, task, changes in [*((task, task, {}) for task in tasks), *own]:
        folder = home if name == tasks[0] else variants / f"{family}-{name}"
        model = build(family, task, settings | changes, folder.name)
        recorded = model.get_encoder() if family in ("marian", "m2m_100") and task == FEATURES else model
        outputs.record_model(folder_made(folder), recorded, task, extras=name == FEATURES and "bart" not in family)
        # transformers saves a family's tensors under the names that its first checkpoints have, unless told not to.
        (model if folder == home else model.half()).save_pretrained(folder, save_original_format=name != "native-names")
        if folder != home:
            (folder / "generation_config.json").unlink(missing_ok=True)


def folder_made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_sentence_models(trunk: Path, testdata: Path) -> None:
    """All six pooling modes side by side, in each spelling of the config."""
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    for spelling in ("new", "old"):
        folder = testdata / f"variants/bert-sentence-{spelling}"
        with tempfile.TemporaryDirectory() as spare:
            shutil.copytree(trunk, spare, dirs_exist_ok=True)
            shutil.copy(testdata / "models/bert/vocab.txt", spare)
            chain = [modules.Transformer(spare, max_seq_length=outputs.LONGEST), modules.Pooling(WIDTH, modes)]
        if spelling == "new":
            chain += [randomize(modules.Dense(6 * WIDTH, 7), "dense"), modules.Normalize()]
        model = SentenceTransformer(modules=chain, device="cpu", prompts={"query": "query: "}).float().eval()
        model.save(str(folder), create_model_card=False)
        if spelling == "old":
            keys = [
                "cls_token",
                "max_tokens",
                "mean_tokens",
                "mean_sqrt_len_tokens",
                "weightedmean_tokens",
                "lasttoken",
            ]
            old = {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{key}": True for key in keys}
            (folder / "1_Pooling/config.json").write_text(json.dumps(old))

        def forward(feed: outputs.Tensors, model: Any = model) -> outputs.Tensors:
            result = model(dict(feed))
            return {name: result[name] for name in ("token_embeddings", "sentence_embedding")}

        outputs.record(folder, hf.AutoConfig.from_pretrained(trunk), "sentence-embedding", forward)
