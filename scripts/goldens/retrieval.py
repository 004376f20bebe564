"""sentence-transformers' sparse, late-interaction and static models, prompts that are not pooled, and rerankers."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import sentence_transformers as st
import torch
import transformers as hf
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling

from goldens import outputs
from goldens.models import WIDTH, randomize
from goldens.outputs import Tensors

EMBEDDING = "sentence-embedding"
TEXTS = ["the ferry left the harbour", "rain"]
PROMPTS = {"query": "what is: ", "document": ""}
ALL_POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def trunk(testdata: Path, family: str, variant: str, task: str) -> Any:
    with tempfile.TemporaryDirectory() as spare:
        shutil.copytree(testdata / "models" / family, spare, dirs_exist_ok=True)
        shutil.copytree(testdata / variant, spare, dirs_exist_ok=True)
        return modules.Transformer(spare, transformer_task=task, max_seq_length=outputs.LONGEST).float()


def save(model: Any, folder: Path) -> None:
    model.save(str(folder), create_model_card=False)
    (folder / "generation_config.json").unlink(missing_ok=True)


def record(folder: Path, config: Any, forward: Any, encoded: Any, task: str = EMBEDDING) -> None:
    """`encoded` is what the model gives for TEXTS with its prompt for queries."""
    outputs.record(folder, config, task, forward)
    vectors = [each.to_dense().tolist() for each in encoded]
    (folder / "golden-queries.json").write_text(json.dumps({"texts": TEXTS, "vectors": vectors}) + "\n")


def write_pooled(model: Any, folder: Path, config: Any, prompt_length: int | None = None) -> None:
    def forward(feed: Tensors) -> Tensors:
        if prompt_length is not None:
            feed["prompt_length"] = torch.full([len(feed["input_ids"])], prompt_length)
        features = dict(feed)
        if isinstance(model[0], modules.StaticEmbedding):
            lengths = feed["attention_mask"].sum(1)
            features = {
                "input_ids": feed["input_ids"][feed["attention_mask"] > 0],
                "offsets": lengths.cumsum(0) - lengths,
            }
        return {"sentence_embedding": model(features)["sentence_embedding"]}

    save(model.eval(), folder)
    record(folder, config, forward, model.encode(TEXTS, prompt_name="query", convert_to_tensor=True))


def write_late_interaction(testdata: Path, config: Any) -> None:
    chain = [trunk(testdata, "bert", "variants/bert-feature-extraction", "feature-extraction")]
    dense = modules.Dense(
        WIDTH, 7, bias=False, activation_function=torch.nn.Identity(), module_input_name="token_embeddings"
    )
    chain += [randomize(dense, "projection"), modules.Normalize(module_input_name="token_embeddings")]
    for name in ("multi-vector", "pylate"):
        folder = testdata / f"variants/bert-{name}"
        save(st.MultiVectorEncoder(modules=chain, device="cpu", prompts=PROMPTS), folder)
        if name == "pylate":
            listed = json.loads((folder / "modules.json").read_text())[:2]
            listed[1]["type"] = "pylate.models.Dense.Dense"
            (folder / "modules.json").write_text(json.dumps(listed))
            shutil.rmtree(folder / "2_Normalize")
            sizes = {"in_features": WIDTH, "out_features": 7, "bias": False}
            (folder / "1_Dense/config.json").write_text(
                json.dumps(sizes | {"activation_function": "torch.nn.modules.linear.Identity"})
            )
            settings = {"model_type": "ColBERT", "query_prefix": PROMPTS["query"], "do_query_expansion": False}
            (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
        model = st.MultiVectorEncoder(str(folder), device="cpu").eval()

        def forward(feed: Tensors, model: Any = model) -> Tensors:
            return {"token_embeddings": model(dict(feed))["token_embeddings"]}

        record(folder, config, forward, model.encode_query(TEXTS, convert_to_numpy=False))


def write_reranker(testdata: Path) -> None:
    folder, first = testdata / "variants/qwen3-logit-score", trunk(testdata, "qwen3", "models/qwen3", "text-generation")
    model = st.CrossEncoder(modules=[first, LogitScore(11, 23)], device="cpu").eval()
    save(model, folder)

    def forward(feed: Tensors) -> Tensors:
        ends = (feed["attention_mask"] * torch.arange(1, feed["input_ids"].shape[1] + 1)).amax(1)
        rows = [{name: value[row : row + 1, :end] for name, value in feed.items()} for row, end in enumerate(ends)]
        return {"logits": torch.cat([model(row)["scores"] for row in rows])}

    outputs.record(folder, hf.AutoConfig.from_pretrained(folder), "text-classification", forward)


def write(testdata: Path) -> None:
    config, options = hf.AutoConfig.from_pretrained(testdata / "models/bert"), {"device": "cpu", "prompts": PROMPTS}
    for pooling, activation in [("max", "relu"), ("sum", "log1p_relu")]:
        chain = [trunk(testdata, "bert", "variants/bert-fill-mask", "fill-mask"), SpladePooling(pooling, activation)]
        write_pooled(st.SparseEncoder(modules=chain, **options), testdata / f"variants/bert-splade-{pooling}", config)

    first = trunk(testdata, "bert", "variants/bert-feature-extraction", "feature-extraction")
    chain = [first, modules.Pooling(WIDTH, ALL_POOLINGS, include_prompt=False)]
    write_pooled(st.SentenceTransformer(modules=chain, **options), testdata / "variants/bert-without-prompt", config, 2)

    table = randomize(modules.StaticEmbedding(first.tokenizer, embedding_dim=9), "static")
    chain = [table, randomize(modules.LayerNorm(9), "norm"), modules.Normalize()]
    write_pooled(st.SentenceTransformer(modules=chain, **options), testdata / "variants/static-embedding", config)
    write_late_interaction(testdata, config)
    write_reranker(testdata)
