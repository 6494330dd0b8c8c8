"""Reinforcement learning: from prompts to scored episodes, and from those to what the losses need."""
