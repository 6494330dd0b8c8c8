"""The reference for models with towers: plain transformers, one sample at a time through the family's own processor."""

import torch

import plain
import tiny
import tiny_media
from tiny_media import KINDS

ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}


def small(name):
    """Options for the processor. Omni's enlarges every frame to 100,000 pixels."""
    return {"size": {"shortest_edge": 64, "longest_edge": 1024}} if "omni" in name else {}


def write_chats(folder, name):
    """With every kind of media that the family takes here. Qwen3-ASR's processor takes one sound for each text."""
    kinds = tuple(kind for kind in KINDS[name] if kind != "video" or tiny_media.HAS_TORCHVISION)
    return tiny_media.write_chats(folder, kinds, most=1 if name == "qwen3_asr" else 2)


def plain_inputs(processor, parts, answer, media, ending="", **options):
    """(what the model takes, how many of its tokens are the prompt)."""
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    given = {name: [x for each, x in media if each == kind] or None for kind, name in ARGUMENTS.items()}
    if given["videos"]:
        facts = [{"total_num_frames": len(x), "fps": 2.0, "frames_indices": [*range(len(x))]} for x in given["videos"]]
        given |= {"video_metadata": facts, "do_sample_frames": False}
        given |= {"fps": 2.0} if "Omni" in type(processor).__name__ else {}
    given = {name: value for name, value in given.items() if value is not None} | options
    prompt = processor.apply_chat_template(turns[:1], add_generation_prompt=True)
    text = prompt if answer is None else processor.apply_chat_template(turns).removesuffix("\n") + ending
    if not media and "ASR" in type(processor).__name__:  # whose processor needs a sound
        processor = processor.tokenizer
    start = len(processor(text=[prompt], **given, return_tensors="pt")["input_ids"][0])
    return processor(text=[text], **given, return_tensors="pt"), start


def logprobs(model, inputs, start):
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, start:, None])[:, 0]


def plain_backward(model, processor, cases, **options):
    model.zero_grad()
    found = torch.cat([logprobs(model, *plain_inputs(processor, *case, **options)) for case in cases])
    (loss := -found.mean()).backward()
    return loss.item()


def reference(folder, name):
    return plain.load(folder, tiny_media.model_class(name)), tiny_media.processor(name)


def greedy(model, processor, parts, media, count, **options):
    inputs, start = plain_inputs(processor, parts, None, media, **options)
    return model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=tiny.TURN_END)[
        0, start:
    ].tolist()
