import asyncio

import torch

from olmo_rl.engines.updates import station
from tests.engines.waiting import asynchronous


@asynchronous
async def test_parcels_of_many_pieces_reach_the_end_of_a_chain_whole(monkeypatch):
    monkeypatch.setattr(station, "PIECE_BYTES", 4096)
    chain = [station.Station("127.0.0.1") for _ in range(5)]
    upstreams = [None, *(one.open_outlet() for one in chain[:-1])]
    await asyncio.gather(*map(station.Station.link, chain, upstreams))
    for size in (128 * 4096 + 1, 8):
        sent = torch.randint(256, [size], dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
        buffers = [sent.clone(), *(torch.zeros_like(sent) for _ in chain[1:])]
        await asyncio.gather(*map(station.Station.pass_on, chain, buffers))
        assert all(torch.equal(buffer, sent) for buffer in buffers)
