"""A tiny vocabulary for each family, in the files that came before tokenizer.json, and transformers' ids for it."""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers as hf
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M_LANGUAGES

CORPUS = [
    "The night ferry left the harbour ten minutes late.",
    "Nobody enjoyed the soup, and the rain was expected.",
    "A wonderful, patient film about two old friends!",
    "Who repaired the bridge? Her crew repaired it in March.",
    "Hello, my dog is cute: it's 3 years old (or 45, or 120).",
    "Add the flour slowly, then let the dough rest - quickly.",
]
TEXTS = ["Hello, my dog is cute", "  Où  est la GARE ?\t你好 🙂 ½", "She said ``no'' -- it's 3,500. ", ""]


def word_pieces(folder: Path, special: list[str]) -> None:
    words = sorted({word for line in CORPUS for word in line.lower().split() if word.isalpha()})[:30]
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = [*special, *".,?!'-0123456789", *letters, *(f"##{letter}" for letter in letters), *words]
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(tokens)) + "\n")


def byte_pairs(folder: Path, special: list[str]) -> None:
    trainer = tokenizers.ByteLevelBPETokenizer()
    trainer.train_from_iterator(CORPUS, vocab_size=290, min_frequency=1, special_tokens=special, show_progress=False)
    trainer.save_model(str(folder))


def pieces(folder: Path, name: str, **options: Any) -> None:
    model = io.BytesIO()
    # The usual rule's table is fifty times the size of the rest, so one family has it.
    settings = {"vocab_size": 90, "hard_vocab_limit": False, "normalization_rule_name": "identity"} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, **settings
    )
    (folder / name).write_bytes(model.getvalue())


def renumber(folder: Path, special: list[str], models: list[str]) -> None:
    """A vocab.json with the models' pieces in another order."""
    processors = [sentencepiece.SentencePieceProcessor(str(folder / name)) for name in models]
    tokens = sorted({each.id_to_piece(at) for each in processors for at in range(3, len(each))})
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(special + tokens)}) + "\n")


def gemma(folder: Path) -> None:
    """Its class reads nothing but a tokenizer.json."""
    trained = tokenizers.SentencePieceBPETokenizer()
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trained.train_from_iterator(CORPUS, vocab_size=90, min_frequency=1, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    hf.GemmaTokenizer(model["vocab"], merges, add_bos_token=True).save_pretrained(folder)


def write_vocabulary(family: str, folder: Path) -> None:
    match family:
        case "bert" | "distilbert" | "electra" | "modernbert" | "nomic_bert":
            word_pieces(folder, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
        case "mpnet":
            word_pieces(folder, ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"])
        case "roberta" | "bart":
            byte_pairs(folder, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        case "gpt2" | "qwen2" | "qwen3" | "smollm3":
            byte_pairs(folder, ["<|endoftext|>"])
        case "xlm-roberta" | "camembert" | "gte" | "mbart":
            pieces(folder, "sentencepiece.bpe.model")
        case "xlnet":
            symbols = "<cls>,<sep>,<pad>,<mask>,<eod>"
            pieces(folder, "spiece.model", control_symbols=symbols, normalization_rule_name="nmt_nfkc")
        case "albert":
            ids = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
            pieces(folder, "spiece.model", control_symbols="[CLS],[SEP],[MASK]", **ids)
        case "deberta-v2":
            names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
            pieces(folder, "spm.model", pad_id=0, bos_id=1, eos_id=2, unk_id=3, **names)
        case "t5" | "mt5":
            pieces(folder, "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        case "marian":
            pieces(folder, "source.spm")
            pieces(folder, "target.spm", vocab_size=60, model_type="bpe")
            renumber(folder, ["</s>", "<unk>", "<pad>", ">>fr<<", ">>de<<"], ["source.spm", "target.spm"])
        case "m2m_100":
            pieces(folder, "sentencepiece.bpe.model", model_type="bpe")
            renumber(folder, ["<s>", "<pad>", "</s>", "<unk>"], ["sentencepiece.bpe.model"])
        case "gemma3_text":
            gemma(folder)
        case _:
            pieces(folder, "tokenizer.model", model_type="bpe", byte_fallback=True, vocab_size=330)


SETTINGS: dict[str, dict[str, Any]] = {
    "modernbert": {"tokenizer_class": "BertTokenizer"},
    "mt5": {"tokenizer_class": "T5Tokenizer", "extra_ids": 0},
    "t5": {"extra_ids": 3},
    "llama": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
    "mistral": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True},
    "phi3": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True},
    "smollm3": {"tokenizer_class": "GPT2Tokenizer"},
    "mbart": {"tokenizer_class": "MBart50Tokenizer", "src_lang": "de_DE"},
    "m2m_100": {"additional_special_tokens": [f"__{code}__" for code in M2M_LANGUAGES["m2m100"]]},
    "qwen3": {"added_tokens_decoder": {"290": {"content": "cute", "special": False}}},
}


def write(family: str, folder: Path) -> Any:
    """Returns transformers' tokenizer."""
    folder.mkdir(parents=True)
    write_vocabulary(family, folder)
    if family in SETTINGS:
        (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS[family]) + "\n")
    hf.AutoConfig.for_model(family).save_pretrained(folder)
    # For Mistral and Phi-3, AutoTokenizer sets the named class aside, and that is what users get.
    named = family not in ("mistral", "phi3") and SETTINGS.get(family, {}).get("tokenizer_class")
    tokenizer = (getattr(hf, named) if named else hf.AutoTokenizer).from_pretrained(folder)

    texts = [*TEXTS, f"the {tokenizer.mask_token or tokenizer.eos_token} is late"]
    rows = [{"text": text, "input_ids": tokenizer(text).input_ids} for text in texts]
    pair = tokenizer(CORPUS[0], CORPUS[1], truncation=True, max_length=21, return_token_type_ids=True)
    rows.append({"text": CORPUS[0], "pair": CORPUS[1], "input_ids": pair.input_ids, "segments": pair.token_type_ids})
    (folder / "golden-tokens.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tokenizer
