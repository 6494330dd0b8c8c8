"""Options in and out: typing and checking their values, YAML, and the rules between them."""
