"""Find the sentence that is closest to a question, with MiniLM from Hugging Face.

pip install "gingham[onnx]" huggingface_hub tokenizers
python embed_sentences.py "What does a cat eat?"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gingham
import gingham.onnx as ort  # in place of `import onnxruntime as ort`

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Kittens need meat or fish several times a day.",
    "The train to Lisbon leaves at nine.",
    "A compiler turns a program into machine code.",
    "Bread rises because yeast gives off gas.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_padding()  # to the longest sentence of a batch
session = ort.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(sentences):
    """A unit vector for each sentence: the mean of its tokens' vectors."""
    batch = tokenizer.encode_batch(sentences)
    ids = np.array([x.ids for x in batch], np.int64)
    mask = np.array([x.attention_mask for x in batch], np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(None, feed)
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


question = " ".join(sys.argv[1:]) or "What does a cat eat?"
with gingham.record() as record:
    similarities = embed(SENTENCES) @ embed([question])[0]
print(question)
for similarity, sentence in sorted(zip(similarities, SENTENCES, strict=True), reverse=True):
    print(f"{similarity:6.2f}  {sentence}")
print(f"\n{record}")
