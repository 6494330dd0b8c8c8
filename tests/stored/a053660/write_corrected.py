"""Have release a053660 start runs on data that it read wrongly: each text begins with a BOS, and it added another.

    python tests/stored/a053660/write_corrected.py CHECKOUT

CHECKOUT is a checkout of that commit. The result, `corrected.tar.xz`, has a model, the data, that release's cache, a
run that was stopped after step 2 and one that is finished. tests/e2e/test_stored_formats.py reads it.
"""

import os
import sys
from pathlib import Path

from write_fixtures import ROOT, move_into_archive, skylift, stop_after_step_2

# A text has 9 tokens with its BOS and EOS, and had 10. So an epoch of 20 windows, which took 7 steps, now has 18 in 6.
TEXTS = [f"<|begin|>kite {number:02}" for number in range(20)]
COMMAND = (
    "train --model {root}/model --data {root}/texts.jsonl --method pretrain --max-length 10 --batch-size 3 "
    "--shuffle false --precision fp32 --lr 0.01 --checkpoint.keep 1"
)


def main():
    from tokenizers.processors import TemplateProcessing

    import tiny

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tiny.save(ROOT / "model", "llama", **small, num_key_value_heads=1, head_dim=4, tie_word_embeddings=True)
    tokenizer = tiny.tokenizer(specials=["<|begin|>"])
    tokenizer.bos_token = "<|begin|>"
    opening = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|begin|> $A", special_tokens=opening)
    tokenizer.save_pretrained(ROOT / "model")
    tiny.write_rows(ROOT / "texts.jsonl", [{"text": text} for text in TEXTS])
    stop_after_step_2(COMMAND + " --output {root}/stopped")
    skylift(COMMAND + " --output {root}/finished")
    move_into_archive("corrected.tar.xz")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(checkout / "src"), str(checkout / "tests")]
    sys.dont_write_bytecode = True
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "SKYLIFT_CACHE": str(ROOT / "cache")}
    ROOT.mkdir()
    main()
