"""Chats rendered through a model's template, and the spans of that text that are trained."""
