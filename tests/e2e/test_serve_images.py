"""`skylift serve` with images, through the real openai client, against transformers."""

import base64

import pytest
import torch

import serving
import tiny
import tiny_media
from plain_media import plain_inputs, reference

SEE = {"type": "text", "text": "see"}


@pytest.mark.slow
def test_a_request_with_an_image_is_answered_as_by_transformers(saved_once):
    """The third request finds a part of its image in the prefix cache, and the last has another of the same size."""
    folder = saved_once(tiny_media.save, "gemma3")
    (model, processor), cached = reference(folder, "gemma3"), []
    with serving.served(folder, "--max-length", 200, "--prefix-cache", 1) as server:
        for seed, question in [(0, "what is it"), (0, "what is it for"), (0, "?"), (1, "what is it")]:
            image, text = tiny_media.picture(seed, 32, 32), {"type": "text", "text": question}
            url = "data:image/png;base64," + base64.b64encode(tiny_media.encoded(image)).decode()
            messages = [{"role": "user", "content": [SEE, {"type": "image_url", "image_url": {"url": url}}, text]}]
            reply = server.client.chat.completions.create(
                model=server.name, messages=messages, temperature=0, max_tokens=8, logprobs=True
            )
            inputs, start = plain_inputs(processor, [SEE, {"type": "image"}, text], None, [("image", image)])
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            output = model.generate(**inputs, max_new_tokens=8, eos_token_id=tiny.TURN_END, **options)
            (choice,) = reply.choices
            assert choice.message.content == processor.decode(output.sequences[0, start:], skip_special_tokens=True)
            expected = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
            assert [x.logprob for x in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)
            assert reply.usage.prompt_tokens == start
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    first, *_, last = (inputs.input_ids[0] == tiny_media.IMAGE).nonzero()[:, 0].tolist()
    assert cached[0] == 0 < cached[3] <= first < cached[2] < last < cached[1]
