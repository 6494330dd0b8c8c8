"""`skylift doctor`. Only `trials` imports torch, and it runs in processes of its own."""
