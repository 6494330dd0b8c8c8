"""An HTTP server with the routes of OpenAI's API, for `skylift serve` and for the agents of RL."""
