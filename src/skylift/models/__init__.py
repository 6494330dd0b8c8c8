"""Loading, adapting and saving transformers models, and what each family supports."""
