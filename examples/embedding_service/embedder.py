"""The model of embed.py on an event loop, with weights that every worker opens by name."""

import asyncio
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Encoding

import teletensor as tt
from embed import Encoder, Weights


class Embedder:
    def __init__(self, session: tt.Session, model: str, persist: bool) -> None:
        """Blocks while the model is fetched and uploaded, so call it through `asyncio.to_thread`."""
        self._session = session
        self._persist = persist
        self._encoder = Encoder(model, self._open_file)
        self._turn = asyncio.Lock()

    def _open_file(self, path: Path) -> Weights:
        # Named by content, so that a new revision of the model is never paired with the old one's weights.
        with path.open("rb") as file:
            self._path, self._name = path, f"embedding-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
        return self._open()

    def _open(self) -> Weights:
        """Of all the workers, only the first uploads."""
        weights: Weights = self._session.open(self._name, create=lambda: tt.load(self._path), persist=self._persist)
        return weights

    async def embed(self, sentences: Sequence[str]) -> np.ndarray:
        batches = await asyncio.to_thread(self._encoder.tokenize, sentences)
        weights = self._encoder.weights
        try:
            return await self._run(batches)
        except tt.TeletensorError as error:
            if error.code not in ("server_restarted", "session_ended", "not_published"):
                raise
            # A restart takes the work in flight with it, and weights that were not persisted.
            await self._reopen(weights)
            return await self._run(batches)

    async def _reopen(self, stale: Weights) -> None:
        async with self._turn:
            if self._encoder.weights is stale:
                self._encoder.weights = await asyncio.to_thread(self._open)

    async def _run(self, batches: Sequence[Sequence[Encoding]]) -> np.ndarray:
        vectors = []
        # In turns, or all the requests that `drain` has held back would queue their work at once.
        async with self._turn:
            for batch in batches:
                await self._session.drain()
                vectors.append(self._encoder.encode_batch(batch))
        return np.asarray(await tt.concat(vectors).into_data_async())
