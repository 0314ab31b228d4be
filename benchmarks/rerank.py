"""Time the reranking of 1,000 pairs of mixed lengths, from text to scores, beside sentence-transformers.

python benchmarks/rerank.py MODEL [--dtype float16]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from sentence_transformers import CrossEncoder

from tokenmill import LLM

NUM_PAIRS = 1000
DOCUMENT_WORDS = (20, 400)
BATCH_SIZES = (32, 128, 512)  # its default is the first

Score = Callable[[str, list[str]], object]


def median_ms(score: Score, words: list[str]) -> float:
    """Every run has new texts of the same lengths. The first only warms up."""
    times = []
    for _ in range(4):
        lengths = random.Random(0)
        query = " ".join(random.choices(words, k=10))
        documents = [" ".join(random.choices(words, k=lengths.randint(*DOCUMENT_WORDS))) for _ in range(NUM_PAIRS)]
        began = time.perf_counter()
        score(query, documents)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) * 1000


def measure(llm: LLM, theirs: CrossEncoder) -> None:
    words = sorted(word for word in llm.get_tokenizer().get_vocab() if word.isascii() and word.isalpha())

    def predict(query: str, documents: list[str], batch_size: int) -> object:
        return theirs.predict([(query, each) for each in documents], batch_size=batch_size)

    print(f"tokenmill: {median_ms(partial(llm.score, use_tqdm=False), words):.0f} ms")
    for size in BATCH_SIZES:
        ms = median_ms(partial(predict, batch_size=size), words)
        print(f"sentence-transformers in batches of {size}: {ms:.0f} ms", flush=True)


def start(model: str, dtype: str) -> tuple[LLM, CrossEncoder]:
    return LLM(model, dtype=dtype, max_model_len=512), CrossEncoder(
        model, model_kwargs={"dtype": getattr(torch, dtype)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float16")
    args = parser.parse_args()
    measure(*start(args.model, args.dtype))


if __name__ == "__main__":
    main()
