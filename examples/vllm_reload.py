"""Lets Skylift send weights to vllm-ascend 0.23, whose workers have no `reload_weights`.

    PYTHONPATH=examples vllm serve MODEL --worker-extension-cls vllm_reload.ReloadWeights ...

It runs in the server's environment, and so imports nothing. vLLM refuses it where the workers have that method already.
"""


class ReloadWeights:
    """vLLM makes this a base class of each worker. The worker's model runner has the method, from vLLM's own."""

    def reload_weights(self, weights_path):
        self.model_runner.reload_weights(weights_path=weights_path)
