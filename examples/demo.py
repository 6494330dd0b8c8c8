"""Teach SmolLM2 what Skylift is, and ask it before and after. Takes about two minutes on two CPU cores."""

import logging
import sys
from pathlib import Path

import transformers

import skylift

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Can you explain what Skylift is?"  # not one of the training questions


def answer(model):
    """Plain transformers: the trained folder needs nothing from Skylift."""
    chat = transformers.pipeline("text-generation", str(model), dtype="float32")
    result = chat([{"role": "user", "content": QUESTION}], do_sample=False, max_new_tokens=48)
    return result[0]["generated_text"][-1]["content"]


def main():
    transformers.logging.disable_progress_bar()
    for library in ("transformers", "huggingface_hub", "torchao", "torch.utils._pytree"):
        logging.getLogger(library).setLevel(logging.ERROR)
    print(f"Fine-tuning {MODEL}. The first run downloads it (270 MB).", flush=True)
    data = Path(__file__).with_name("demo.jsonl")
    try:
        trained = skylift.train(
            skylift.Config(model=MODEL, data=data, output="out-demo", epochs=5, batch_size=8, lr=2e-4)
        )
    except skylift.SkyliftError as error:
        sys.exit(f"error: {error}")
    print(f"\nQuestion: {QUESTION}\n\nBefore: {answer(MODEL)}\n\nAfter: {answer(trained)}")


if __name__ == "__main__":
    main()
