"""Local embeddings for `Relevance`, with no PyTorch.

    pip install onnxruntime 'tokenizers>=1' huggingface-hub

Then pass `Relevance(MiniLM())`. The first use downloads 90 MB from Hugging Face.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from langchain_core.embeddings import Embeddings
from onnxruntime import InferenceSession
from tokenizers import Tokenizer, Truncation

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class MiniLM(Embeddings):
    """all-MiniLM-L6-v2, an English model that reads the first 256 tokens of a text."""

    def __init__(self) -> None:
        self.model = InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=256)
        self.tokenizer = tokenizer.compile()

    def embed_query(self, text: str) -> list[float]:
        ids = np.array([self.tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = self.model.run(None, inputs)[0][0].mean(axis=0)
        return list(map(float, mean / np.linalg.norm(mean)))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [self.embed_query(text) for text in texts]
