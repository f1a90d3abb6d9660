import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from olmo_rl.distributed.transport import GlooReceiver, GlooSender, checksums


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


def test_every_receiver_gets_the_bucket_over_loopback_only():
    bucket = [("a", torch.randn(3, 5).bfloat16()), ("b", torch.randn(7))]
    before = listening()
    sender = GlooSender("127.0.0.1", receivers=2)

    def receive(rank):
        return GlooReceiver(**sender.init_info, rank=rank, address="127.0.0.1").receive(**sender.update_info(bucket))

    with ThreadPoolExecutor() as threads:
        results = [threads.submit(receive, rank) for rank in (1, 2)]
        sender.connect()
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        sender.send(bucket)
        for result in results:
            torch.testing.assert_close(dict(result.result()), dict(bucket), rtol=0, atol=0)
    sender.close()


def test_a_checksum_is_the_crc_of_the_bytes():
    assert checksums([("w", torch.tensor([[1.0], [-2.0]]).bfloat16())]) == {"w": zlib.crc32(b"\x80\x3f\x00\xc0")}
