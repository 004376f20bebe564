"""Writes samples/: what scipy, scikit-learn and transformers make of a few samples on the tiny models."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import sklearn.metrics
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

from .vocabularies import CORPUS

Record = dict[str, Any]

# More than ten, so that the depth of a ranking counts.
CANDIDATES = 13
# An epsilon that moves a model's logits well beyond rounding.
OTHER_EPSILON = 0.05


def load(testdata: Path, folder: str, kind: Any, **changes: Any) -> tuple[Any, Any]:
    """A variant takes its family's tokenizer."""
    model = kind.from_pretrained(testdata / folder, dtype=torch.float32, **changes).eval()
    return model, hf.AutoTokenizer.from_pretrained(testdata / "models" / model.config.model_type)


def ranked_pairs() -> list[Record]:
    """The last query has nothing relevant, and the rows of all are mixed."""
    chance, words = random.Random(0), " ".join(CORPUS).split()
    rows = [
        {"query": query, "passage": " ".join(chance.sample(words, 4)), "label": chance.choice(grades)}
        for query, grades in zip(CORPUS, ([0, 0, 0, 1, 3], [0, 0, 0, 0, 2], [0, 0, 1], [0]), strict=False)
        for _ in range(CANDIDATES)
    ]
    chance.shuffle(rows)
    return rows


def ranking_metrics(rows: list[Record], scores: Any) -> Record:
    order = np.argsort([row["query"] for row in rows], kind="stable")
    labels = np.array([row["label"] for row in rows])[order].reshape(-1, CANDIDATES)
    scores = np.asarray(scores)[order].reshape(-1, CANDIDATES)
    is_relevant = np.take_along_axis(labels, np.argsort(-scores), 1)[:, :10] > 0
    return {
        "spearman": scipy.stats.spearmanr(scores.ravel(), labels.ravel()).statistic,
        "ndcg@10": sklearn.metrics.ndcg_score(labels, scores, k=10),
        "mrr@10": (is_relevant.any(1) / (is_relevant.argmax(1) + 1)).mean(),
    }


def embeddings(testdata: Path) -> Record:
    rows, model = ranked_pairs(), SentenceTransformer(str(testdata / "variants/bert-sentence-old"), device="cpu")
    queries, passages = (model.encode([row[key] for row in rows]) for key in ("query", "passage"))
    return {"samples": rows, "metrics": ranking_metrics(rows, model.similarity_pairwise(queries, passages))}


def reranker(testdata: Path) -> Record:
    """The classifier's first logit stands for a score."""
    rows, (model, tokenizer) = ranked_pairs(), load(testdata, "models/bert", hf.AutoModelForSequenceClassification)
    scores = [float(model(**tokenizer(row["query"], row["passage"], return_tensors="pt")).logits[0, 0]) for row in rows]
    return {"samples": rows, "metrics": ranking_metrics(rows, scores)}


def generation(testdata: Path, family: str, kind: Any) -> Record:
    """The reference is the model, and the export the same with another epsilon."""
    reference, tokenizer = load(testdata, f"models/{family}", kind)
    export, _ = load(testdata, f"models/{family}", kind, layer_norm_epsilon=OTHER_EPSILON)
    rows = [
        {"text": text, "target": target[: 8 + 5 * at]}
        for at, (text, target) in enumerate(zip(CORPUS, CORPUS[1:], strict=False))
    ]
    losses, tokens, divergences = np.zeros(2), 0, []
    for row in rows:
        ids = tokenizer(row["text"], return_tensors="pt").input_ids
        is_seq2seq = reference.config.is_encoder_decoder
        labels = tokenizer(row["target"].strip(), return_tensors="pt").input_ids if is_seq2seq else ids
        count = labels.shape[1] - (not is_seq2seq)
        sides = [model(input_ids=ids, labels=labels) for model in (reference, export)]
        losses, tokens = losses + [float(side.loss) * count for side in sides], tokens + count
        divergences += list(scipy.stats.entropy(*(side.logits[0].double().softmax(-1) for side in sides), axis=1))
    perplexity = dict(zip(("reference", "onnx"), np.exp(losses / tokens), strict=True))
    return {"samples": rows, "epsilon": OTHER_EPSILON, "perplexity": perplexity, "kl_divergence": np.mean(divergences)}


def generated(testdata: Path, family: str, kind: Any) -> list[Record]:
    """The model's likeliest token is made to end a text in some runs, since a random model seldom ends one."""
    model, tokenizer = load(testdata, f"models/{family}", kind)
    prompt = "The night ferry left"
    feed = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    start = 1 if model.config.is_encoder_decoder else feed.input_ids.shape[1]

    def tokens(settings: Record) -> list[int]:
        return list(model.generate(**feed, do_sample=False, **settings)[0, start:].tolist())

    varied = tokens({"max_new_tokens": 8, "no_repeat_ngram_size": 1})
    ends, beams = {"eos_token_id": varied[2:5]}, {"num_beams": 3, "no_repeat_ngram_size": 2}
    runs: list[Record] = [
        {"repetition_penalty": 1.7},
        {"encoder_repetition_penalty": 2.5, "encoder_no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[varied[0]] * 2, [varied[1]]]},
        {"suppress_tokens": varied[1:2], "begin_suppress_tokens": varied[:1], "sequence_bias": [[varied[3:4], 0.7]]},
        {**ends, "no_repeat_ngram_size": 1, "min_new_tokens": 6},
        {**ends, "no_repeat_ngram_size": 1, "min_length": start + 4},
        {**beams, "repetition_penalty": 1.3, "renormalize_logits": True},
        {**beams, **ends},
        {**beams, **ends, "length_penalty": 2.0, "early_stopping": True},
        {**beams, **ends, "length_penalty": 2.0, "early_stopping": "never"},
        {**beams, **ends, "length_penalty": -0.5, "min_new_tokens": 3},
    ]
    found = []
    for settings in [{"max_length": start + 7}, *({"max_new_tokens": 12, **run} for run in runs)]:
        new, stops = tokens(settings), settings.get("eos_token_id", [])
        text = tokenizer.decode([token for token in new if token not in stops], skip_special_tokens=True)
        found.append({"prompt": prompt, "settings": settings, "text": text})
    return found


def predictions(testdata: Path) -> list[Record]:
    texts = [*CORPUS[:3], "Où est  la GARE, my friend? 你好"]
    masked = ["The {0} left late.", "{0} enjoyed the {0}!"]
    runs = [
        ("models/bert", "text-classification", hf.AutoModelForSequenceClassification, texts),
        ("variants/gpt2-text-classification", "text-classification", hf.AutoModelForSequenceClassification, texts),
        ("variants/bert-token-classification", "token-classification", hf.AutoModelForTokenClassification, texts),
        ("variants/roberta-token-classification", "token-classification", hf.AutoModelForTokenClassification, texts),
        ("variants/bert-fill-mask", "fill-mask", hf.AutoModelForMaskedLM, masked),
        ("variants/bert-feature-extraction", "feature-extraction", hf.AutoModel, ["The dog"]),
    ]
    found = []
    for folder, task, kind, inputs in runs:
        model, tokenizer = load(testdata, folder, kind)
        options = {"aggregation_strategy": "first"} if task == "token-classification" else {}
        pipeline = hf.pipeline(task, model=model, tokenizer=tokenizer, device="cpu", **options)
        inputs = [text.format(tokenizer.mask_token) for text in inputs]
        found.append({"model": folder, "rows": [{"text": text, **as_printed(task, pipeline(text))} for text in inputs]})
    model = SentenceTransformer(str(testdata / "variants/bert-sentence-new"), device="cpu")
    rows = [{"text": text, "embedding": model.encode(text).tolist()} for text in texts]
    return [*found, {"model": "variants/bert-sentence-new", "rows": rows}]


def as_printed(task: str, result: Any) -> Record:
    """Under the keys that `lockstep run --json` has."""
    if task == "token-classification":
        return {"entities": result}
    if task == "fill-mask":
        masks = result if isinstance(result[0], list) else [result]
        return {**masks[0][0], "masks": masks}
    return {"embedding": result[0]} if task == "feature-extraction" else dict(result[0])


@torch.no_grad()
def write(testdata: Path) -> None:
    goldens = {
        "embeddings": embeddings(testdata),
        "reranker": reranker(testdata),
        "gpt2": generation(testdata, "gpt2", hf.AutoModelForCausalLM),
        "t5": generation(testdata, "t5", hf.AutoModelForSeq2SeqLM),
        "generated": {
            "gpt2": generated(testdata, "gpt2", hf.AutoModelForCausalLM),
            "t5": generated(testdata, "t5", hf.AutoModelForSeq2SeqLM),
            "bart": generated(testdata, "bart", hf.AutoModelForSeq2SeqLM),
        },
        "predictions": predictions(testdata),
    }
    (testdata / "samples").mkdir(exist_ok=True)
    for name, golden in goldens.items():
        (testdata / f"samples/{name}.json").write_text(json.dumps(golden, default=lambda value: value.item()) + "\n")
