"""Where the losses that go beside next-token prediction can take effect."""

from skylift.config import Config
from skylift.config.changed import refuse_changed
from skylift.errors import SkyliftError

_SWITCHES = ("mtp.layers", "indexer_weight")


def check(config: Config) -> None:
    if not config.mtp.layers:
        refuse_changed(config, ["mtp.weight"], "needs --mtp.layers")
    if config.method not in ("sft", "pretrain"):
        refuse_changed(config, _SWITCHES, "needs --method sft or pretrain")
    if config.lora.rank:
        refuse_changed(config, _SWITCHES, "trains weights that an adapter does not hold. Leave out --lora.rank")
    if config.indexer_weight and config.compile:
        raise SkyliftError("--compile cannot be used with --indexer-weight, which reads what attention is given.")
