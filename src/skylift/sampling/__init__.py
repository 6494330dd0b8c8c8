"""Text generation. One interface covers the local sampler, the same sampler in a subprocess, and a vLLM server."""
