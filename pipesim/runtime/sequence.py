"""Blocks for a sequence that is cut among context-parallel devices, or into pieces run in turn.

Only a layer that mixes tokens needs them. Arrays are (rows, tokens, ...).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipesim.runtime.batch import Tokens, spread
from pipesim.runtime.blocks import Block, Chain, Each, Labels, Pending
from pipesim.runtime.precision import Array
from pipesim.runtime.site import Site
from pipesim.runtime.tensor_parallel import SEQUENCE_AXIS


@dataclass(frozen=True, eq=False)
class _Rearranging:
    """A linear map that saves nothing: `there`, and its transpose `back`."""

    site: Site

    @property
    def tokens(self) -> Tokens:
        assert self.site.cut and self.site.cut.tokens
        return self.site.cut.tokens

    async def there(self, x: Array) -> Array:
        raise NotImplementedError

    async def back(self, x: Array) -> Array:
        raise NotImplementedError

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await self.there(x), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self.back(dy)


class GatherTokens(_Rearranging):
    """From the device's tokens to all those of the piece. A ring moves the same values in turn."""

    async def there(self, x: Array) -> Array:
        gathered = await self.site.context.all_gather(x, "context", SEQUENCE_AXIS)
        return gathered[:, self.tokens.gathered.argsort()]

    async def back(self, x: Array) -> Array:
        by_peer = x[:, self.tokens.gathered]
        return await self.site.context.reduce_scatter(by_peer, "context", SEQUENCE_AXIS)


class TokensForHeads(_Rearranging):
    """From the device's tokens and all its heads to all tokens of the piece and a share of them."""

    async def there(self, x: Array) -> Array:
        peers = self.site.context
        received = await peers.all_to_all(np.stack(np.split(x, len(peers), axis=-1)), "context")
        return np.concatenate(received, SEQUENCE_AXIS)[:, self.tokens.gathered.argsort()]

    async def back(self, x: Array) -> Array:
        peers = self.site.context
        by_peer = np.split(x[:, self.tokens.gathered], len(peers), SEQUENCE_AXIS)
        return np.concatenate(await peers.all_to_all(np.stack(by_peer), "context"), axis=-1)


class HeadsForTokens(TokensForHeads):
    there, back = TokensForHeads.back, TokensForHeads.there


class Carry(_Rearranging):
    """From a piece to the whole sequence, of which a causal layer reads only the pieces so far.

    The cache outlives the piece's forward, and the gradient of earlier tokens waits for theirs.
    So forwards must run in the pieces' order, and backwards in the reverse.
    """

    def _key(self, role: str) -> object:
        assert self.site.cut
        return self, role, self.site.cut.rows[0]

    async def there(self, x: Array) -> Array:
        piece, length = self.tokens.piece, self.tokens.length
        whole = self.site.carried.setdefault(self._key("cache"), spread(x, piece, length))
        whole[:, piece] = x
        return np.array(whole)

    async def back(self, x: Array) -> Array:
        carried, piece = self.site.carried, self.tokens.piece
        later = carried.pop(self._key("gradient"), None)
        total = x if later is None else x + later
        if piece.start:
            carried[self._key("gradient")] = total
        else:
            del carried[self._key("cache")]
        return total[:, piece].copy()


@dataclass(frozen=True)
class AtPositions:
    """Runs `body` on whole sequences, which are zero but for the device's own tokens."""

    site: Site
    body: Block
    splits_sequence: bool = False  # sequence parallelism has divided those tokens further

    def _place(self, own_length: int) -> tuple[Array, int]:
        tokens, group = self.site.cut and self.site.cut.tokens, self.site.groups.tensor
        peers, peer = (len(group), group.index) if self.splits_sequence else (1, 0)
        positions = tokens.own if tokens else np.arange(own_length * peers)
        return np.split(positions, peers)[peer], tokens.length if tokens else len(positions)

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        positions, length = self._place(x.shape[SEQUENCE_AXIS])
        y, saved = await self.body.forward(spread(x, positions, length), labels)
        return y[:, positions], saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        positions, length = self._place(dy.shape[SEQUENCE_AXIS])
        dx = await self.body.backward(saved, spread(dy, positions, length), pending)
        return None if dx is None else dx[:, positions]


class _OwnTokens(_Rearranging):
    async def there(self, x: Array) -> Array:
        return x[:, self.tokens.own]

    async def back(self, x: Array) -> Array:
        return self.tokens.spread(x)


class Queries(NamedTuple):
    """Where attention's queries stand among the keys, and which share of the heads they have."""

    positions: Array | slice = slice(None)
    peer: int = 0
    peers: int = 1


class _WithQueries(_Rearranging):
    """Adds `Queries` to (q, k, v)."""

    async def there(self, x: Any) -> Any:
        peers, tokens = self.site.context, self.tokens
        traded = Queries(tokens.piece, peers.index, len(peers))
        return *x, traded if self.site.mesh.trades_heads else Queries(tokens.own)

    async def back(self, x: Array) -> Array:
        return x


def attending(site: Site, core: Block) -> Block:
    """`core` takes (q, k, v), and with them `Queries` if the sequence is cut."""
    if not site.cuts_sequence:
        return core
    if site.mesh.trades_heads:
        keys = [Chain(TokensForHeads(site), Carry(site)) for _ in "kv"]
        inputs = Each(TokensForHeads(site), *keys)
        return Chain(inputs, _WithQueries(site), core, HeadsForTokens(site))
    keys = [Chain(GatherTokens(site), Carry(site)) for _ in "kv"]
    return Chain(Each(Chain(), *keys), _WithQueries(site), core)


def recurring(site: Site, core: Block, inputs: int) -> Block:
    """`core` is causal and takes this many arrays. Each device repeats it from the first token."""
    if not site.cuts_sequence:
        return core
    whole = (Chain(GatherTokens(site), Carry(site)) for _ in range(inputs))
    return Chain(Each(*whole), core, _OwnTokens(site))
