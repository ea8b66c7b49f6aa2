"""Tensors that are split over several devices. Each is made of ordinary ones, and the server knows only those.

A move between devices parks its session until the source's earlier work is done. So everything here queues all moves
of operands first, then the ops of all shards, and then the moves of partial results.

The modules that this is built on import only `hooks`, and reach the rest from paths that no ordinary tensor takes.
"""
