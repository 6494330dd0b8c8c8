"""An adapter that peft has saved, put on a model to train it further or to merge it. peft's own loading is the rule."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import nn

from skylift.errors import SkyliftError, first_line
from skylift.models import hf_compat, lora, mtp
from skylift.models.hf_compat import PEFT_PREFIX, unwrap_peft
from skylift.models.rounding import RoundingLoss
from skylift.models.source import ModelSource

# peft writes these beside an embedding that it saves, and never reads them back.
_REDUNDANT = (".modules_to_save.", ".trainable_tokens_")


class StoredAdapter:
    """Adapts `model` in place. It may be on the meta device, and then `tensors` says what loading would have given."""

    @lora.without_peft_warnings()
    def __init__(self, model: Any, source: ModelSource, is_reward: bool) -> None:
        assert source.adapter
        self._model, self._source, self._is_reward = model, source, is_reward
        self.tensors: dict[str, torch.Tensor] = {}  # by their names in the adapted model, a tied one under each name
        self._stored_names: list[str] = []
        lora.stored_options(source.adapter)
        try:
            self.wrapper = self._load(source.adapter)
        except (IndexError, KeyError, RuntimeError, SafetensorError, ValueError) as error:
            raise SkyliftError(
                f"the adapter {source.adapter} does not fit its model ({first_line(error)}). "
                "Check that it is whole, and that base_model_name_or_path names the model that it was trained on."
            ) from None
        self.wrapper.peft_config["default"].base_model_name_or_path = source.base
        self._warn_of_unstored_rows()

    def _load(self, adapter: Path) -> Any:
        model, config = self._model, peft.LoraConfig.from_pretrained(str(adapter))
        config.inference_mode = False
        new_head = self._is_reward and config.task_type != "SEQ_CLS"
        if config.task_type == "SEQ_CLS" and not self._is_reward:
            raise SkyliftError(f"{adapter} is a reward model's adapter. It can only go on with --method reward.")
        config.task_type = "SEQ_CLS" if self._is_reward else "CAUSAL_LM"
        stored = peft.load_peft_weights(str(adapter), device="cpu")
        # peft may have shortened the names, and those in MTP layers are not listed: see `lora.list_targets_in_full`.
        if (config.target_parameters or mtp.layers(model)) and config.target_modules:
            config.target_modules = lora.adapted_modules(stored).intersection(lora.adaptable_layers(model))
        method = config.init_lora_weights
        if hf_compat.starts_from_weight(method) and model.device.type == "meta":  # `InitialWeights` does that part.
            config.init_lora_weights = True
        targets, wrapper = config.target_modules, lora.inject(model, config)
        if targets and mtp.layers(model):
            lora.list_targets_in_full(wrapper, targets)
        wrapper.peft_config["default"].init_lora_weights = method
        for parameter in model.parameters():
            if parameter.requires_grad:  # Or a module that is saved whole would be rounded to the base's type.
                parameter.data = parameter.data.float()
        if new_head:
            fresh = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
            stored |= {name: x for name, x in fresh.items() if ".score." in name}
        # peft renames and converts what is stored, so this hook is where its final form can be seen.
        with wrapper.register_load_state_dict_pre_hook(lambda _, state, *__: self._record(state, new_head)):
            peft.set_peft_model_state_dict(wrapper, stored)
        hf_compat.separate_tied_adapters(model, wrapper.peft_config["default"], self.tensors)
        for name, _ in model.named_parameters():
            if ".lora_" in name and name not in self.tensors:
                raise ValueError(f"it lacks {name}")
        return wrapper

    def _record(self, loading: dict[str, torch.Tensor], new_head: bool) -> None:
        state = self._model.state_dict(keep_vars=True)
        given = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in loading.items()}
        given = {name: tensor for name, tensor in given.items() if not (new_head and name.startswith("score."))}
        self._stored_names = [name for name in state if name in given]
        values: dict[torch.Tensor, torch.Tensor] = {}
        for name in self._stored_names:
            if given[name].shape != state[name].shape:
                raise ValueError(f"its {name} has shape {list(given[name].shape)}, not {list(state[name].shape)}")
            if state[name] in values and not torch.equal(values[state[name]], given[name]):
                self._warn(f"has its own {name}, which its model ties to the embedding. As in peft, both get that one.")
            values[state[name]] = given[name]
        self.tensors = {name: values[tensor] for name, tensor in state.items() if tensor in values}
        if unused := [x for x in given if x not in state and not any(part in x for part in _REDUNDANT)]:
            self._warn(f"has tensors that its model has no place for: {min(unused)}, {len(unused)} in all. Unused.")

    def _warn_of_unstored_rows(self) -> None:
        source, size = self._source, self._source.text_config.vocab_size
        for path, layer in self._model.named_modules() if size > (source.base_vocab_size or size) else ():
            if layer in (self._model.get_input_embeddings(), self._model.get_output_embeddings()):
                names = {hf_compat.strip_peft_wrappers(name) for name in self.tensors}
                if f"{path}.weight" not in names and not any(x.startswith(f"{path}.trainable_") for x in names):
                    self._warn(
                        f"has {size:,} tokens and its model {source.base_vocab_size:,}, but it does not store {path}, "
                        "whose new rows start from the mean of the others. Save it with save_embedding_layers=True."
                    )

    def _warn(self, text: str) -> None:
        self._source.warn_once(f"the adapter {self._source.adapter} {text}")

    def frozen(self) -> dict[str, torch.Tensor]:
        """What the adapter stores and training leaves alone, such as an embedding with added tokens."""
        state = self._model.state_dict(keep_vars=True)
        return {name: self.tensors[name] for name in self._stored_names if not state[name].requires_grad}

    @lora.without_peft_warnings()
    def merge(self, rounding: RoundingLoss | None = None) -> Any:
        """The model with the adapter folded into its weights."""
        model = self._model
        embedding, head = model.get_input_embeddings(), None if self._is_reward else model.get_output_embeddings()
        changes = hf_compat.mergeable_layer(embedding) or hf_compat.mergeable_layer(head)
        if head and changes and not hf_compat.shares_trainable_tokens(head):
            head = unwrap_peft(head)
            if head.weight is unwrap_peft(embedding).weight:  # Merging into either would change the other too.
                head.weight = nn.Parameter(head.weight.detach().clone())
        for layer in list(model.modules()) if rounding else ():
            if rounding and isinstance(layer, peft.tuners.lora.Linear | peft.tuners.lora.Embedding):
                before = layer.weight.detach().clone()
                layer.merge()
                rounding.add(before, layer.weight.detach())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(were merged|already merged)")
            merged = self.wrapper.merge_and_unload().requires_grad_(True)
        if isinstance(head := merged.get_output_embeddings(), nn.Linear):
            head.out_features, head.in_features = head.weight.shape  # peft swaps them in a head that it has tied.
        return merged
