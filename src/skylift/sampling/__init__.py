"""Generation: the built-in engine, in this process or another, and a vLLM server, behind one interface."""
