"""The process behind `edges.TimingEdge`: PORT CERTIFICATE SNS_CERTIFICATE."""

import asyncio
import re
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path


def answer(status: int, body: bytes = b"ok") -> bytes:
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


async def misbehave(number: int, reader, writer) -> None:
    if number % 3 == 0:
        await reader.read()
    elif number % 3 == 1:
        for byte in b"HTTP/1.1 200 OK\r\nX-Drip: " + b"x" * 100:
            writer.write(bytes([byte]))
            await writer.drain()
            await asyncio.sleep(0.5)
    else:
        writer.write(answer(500))


async def converse(reader, writer) -> None:
    with suppress(OSError, asyncio.IncompleteReadError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            if head.startswith(b"GET"):
                writer.write(answer(200, Path(sys.argv[3]).read_bytes()))
                continue
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            now = time.monotonic()
            if bad := re.search(rb"(?i)host: bad(\d+)", head):
                await misbehave(int(bad[1]), reader, writer)
            else:
                writer.write(answer(200))
                print(re.search(rb'"messageId":"(.*?)"', body)[1].decode(), now, file=LOG)
    writer.close()


async def main() -> None:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(sys.argv[2])
    server = await asyncio.start_server(converse, "127.0.0.1", int(sys.argv[1]), ssl=context)
    await server.serve_forever()


with open("arrivals.log", "w", buffering=1) as LOG:
    asyncio.run(main())
