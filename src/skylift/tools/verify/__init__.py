"""`skylift verify`: whether an OpenAI-style server has the prompts, stops and log-probs of a model's training."""
