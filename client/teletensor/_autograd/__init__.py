"""Reverse-mode differentiation: a tape in the client whose derivatives are ordinary ops.

`tape` records, `history` keeps that right across views and writes, `backward` walks, and `derivatives` has the rules.
"""
