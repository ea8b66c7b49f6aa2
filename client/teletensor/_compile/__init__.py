"""`compile`: `tracer` records a function, `trace` replays the recording, and `function` picks the one that fits."""
