"""Inner-product search with a Hugging Face encoder: DPR, E5 or a sentence-transformers model."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mhr.data.records import Paragraph
from mhr.data.retrieval import store
from mhr.errors import UserError

MAX_TOKENS = 256  # DPR's limit; a passage of 100 words fits.
_BATCH = 32
_DPR_SIDE = re.compile(r"(?:ctx|question)_encoder(?=[^/]*/?$)")
_E5 = re.compile(r"(?<![a-z0-9])e5(?![a-z0-9])", re.IGNORECASE)
_POOLINGS = {"pooling_mode_cls_token", "pooling_mode_mean_tokens"}


def fingerprint(name: str) -> str:
    """Differs between encoders, and changes with the files of one that is a folder."""
    sides = _sides(name)
    paths = sorted(p for side in sides for p in Path(side).glob("*") if p.is_file())
    return store.digest(sides, [store.version(path) for path in paths])


def scores(
    questions: Sequence[str], passages: store.Passages, folder: Path, name: str
) -> Iterator[Iterator[np.ndarray]]:
    """For each shard, and then each question, the scores of the shard's passages."""
    for_questions, for_passages = _sides(name)
    encoder = Encoder(for_questions)
    asked = encoder.questions(questions)
    if for_passages != for_questions:
        encoder = Encoder(for_passages)
    shards = store.build_shards(
        folder, passages, lambda batch: {"vectors": encoder.passages(batch).astype(np.float16)}
    )
    for shard in shards:
        vectors = store.load_array(shard, "vectors").astype(np.float32)
        yield (row for i in range(0, len(asked), 256) for row in asked[i : i + 256] @ vectors.T)


def _sides(name: str) -> tuple[str, str]:
    """The encoders of questions and of passages. DPR has one of each, and either names both."""
    name = str(Path(name).expanduser())
    return _DPR_SIDE.sub("question_encoder", name), _DPR_SIDE.sub("ctx_encoder", name)


class Encoder:
    """Texts to vectors, in the input format and with the pooling that the model was trained on."""

    def __init__(self, name: str):
        try:
            import torch
        except ImportError as error:
            raise UserError(
                "retrieval.encoder needs PyTorch: install mhr's torch extra."
            ) from error
        import transformers

        try:
            self._dpr = transformers.AutoConfig.from_pretrained(name).model_type == "dpr"
            if self._dpr and not _DPR_SIDE.search(name):
                raise ValueError("DPR's two names must differ by ctx_encoder and question_encoder")
            # AutoModel takes any DPR checkpoint for a question encoder, and drops its weights.
            for_passages = self._dpr and name == _sides(name)[1]
            loader: Any = transformers.DPRContextEncoder if for_passages else transformers.AutoModel
            self._model = loader.from_pretrained(name, dtype=torch.float32)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._first_token = not self._dpr and _pools_first_token(name)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load retrieval.encoder {name}: {error}") from error
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._e5 = _E5.search(Path(name).name) is not None

    def questions(self, questions: Sequence[str]) -> np.ndarray:
        return self._encode([f"query: {q}" if self._e5 else q for q in questions])

    def passages(self, passages: Sequence[Paragraph]) -> np.ndarray:
        if self._dpr:
            return self._encode([(p.title, p.text) for p in passages])
        prefix = "passage: " if self._e5 else ""
        return self._encode([prefix + f"{p.title} {p.text}".strip() for p in passages])

    def _encode(self, inputs: Sequence[str | tuple[str, str]]) -> np.ndarray:
        import torch

        # Inputs of like length share a batch, to save padding.
        order = np.argsort([len("".join(item)) for item in inputs], kind="stable")
        vectors = []
        for start in range(0, len(order), _BATCH):
            batch = self._tokenizer(
                [inputs[i] for i in order[start : start + _BATCH].tolist()],
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                return_token_type_ids=False,  # DPR was trained with title and text as one segment.
                return_tensors="pt",
            ).to(self._model.device)
            with torch.inference_mode():
                vectors.append(self._pool(self._model(**batch), batch["attention_mask"]).cpu())
        return torch.cat(vectors).numpy()[np.argsort(order)]

    def _pool(self, output: Any, mask: Any) -> Any:
        if self._dpr:
            return output.pooler_output
        states = output.last_hidden_state  # [batch, length, width]
        pooled = states[:, 0] if self._first_token else (states * mask[..., None]).sum(1)
        return pooled / pooled.norm(dim=-1, keepdim=True)


def _pools_first_token(name: str) -> bool:
    """What a sentence-transformers model declares. Any other is pooled by the mean."""
    from transformers.utils import cached_file

    path = cached_file(name, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
    declared = json.loads(Path(path).read_bytes()) if path else {}
    modes = {key for key, on in declared.items() if key.startswith("pooling_mode_") and on}
    if len(modes) > 1 or modes - _POOLINGS:
        raise ValueError(f"it pools by {', '.join(sorted(modes))}, not the mean or the first token")
    return "pooling_mode_cls_token" in modes
