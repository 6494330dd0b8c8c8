"""The reference: plain transformers and plain PyTorch, one sample at a time. Nothing here imports Skylift."""

import torch
import transformers


def load(folder, kind=transformers.AutoModelForCausalLM, attention="eager"):
    options = {"dtype": torch.float32, "attn_implementation": attention, "experts_implementation": "eager"}
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model.eval()


def encode(tokenizer, prompt, answer, end="<|im_end|>"):
    """(ids, mask) of a one-turn chat: the answer is supervised through its end-of-turn token."""
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    ids = tokenizer.apply_chat_template(turns, return_dict=False)
    start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
    stop = ids.index(tokenizer.convert_tokens_to_ids(end), start)
    return ids, [start <= index <= stop for index in range(len(ids))]


def forward(model, ids, mask, **options):
    """(the summed log-probability of the supervised tokens, the model's output)."""
    ids, mask = torch.tensor(ids).long(), torch.tensor(mask)
    output = model(input_ids=ids[None], use_cache=False, **options)
    logprobs = output.logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[mask[1:]].sum(), output


def backward(model, sequences, aux_weight=0.0):
    """Set the gradients of one step on (ids, mask) pairs, and return its loss."""
    model.zero_grad()
    supervised, total = sum(sum(mask) for _, mask in sequences), 0.0
    for ids, mask in sequences:
        if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
            model(input_ids=torch.tensor([[0]]))  # or it would keep the frequencies of an earlier, longer sample
        logprob, output = forward(model, ids, mask, **({"output_router_logits": True} if aux_weight else {}))
        (-logprob / supervised + (aux_weight * output.aux_loss / len(sequences) if aux_weight else 0)).backward()
        total -= logprob.item() / supervised
    return total


def fit(model, steps, lr, weight_decay=0.0, clip=1.0, betas=(0.9, 0.999)):
    """AdamW over `steps`, each a list of (ids, mask). Returns the losses and the gradient norms."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas)
    losses, norms = [], []
    for sequences in steps:
        losses.append(backward(model, sequences))
        norms.append(torch.nn.utils.clip_grad_norm_(trained, clip).item())
        optimizer.step()
    return losses, norms


def assert_same_gradients(model, reference, tolerance=1e-4):
    """Each gradient within `tolerance` of its own norm. One that is zero but for rounding (a key bias) may differ."""
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    floor = 1e-7 * torch.nn.utils.get_total_norm([grad for grad in expected.values() if grad is not None])
    assert floor > 0
    for name, parameter in model.named_parameters():
        wanted = expected.pop(name)
        got, wanted = (torch.zeros_like(parameter) if grad is None else grad for grad in (parameter.grad, wanted))
        assert (got.cpu() - wanted.cpu()).norm() <= tolerance * wanted.norm() + floor, name
    assert not expected
