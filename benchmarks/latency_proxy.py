"""A loopback proxy that adds a delay to each round trip: PORT TARGET_HOST TARGET_PORT SECONDS."""

import asyncio
import sys


async def main(port, target_host, target_port, round_trip):
    loop = asyncio.get_running_loop()

    async def forward(reader, writer, delay):
        while data := await reader.read(2**20):
            loop.call_later(delay, writer.write, data) if delay else writer.write(data)
        loop.call_later(delay, writer.close)

    async def connect(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(target_host, target_port)
        directions = (
            forward(client_reader, server_writer, 0),
            forward(server_reader, client_writer, round_trip),
        )
        await asyncio.gather(*directions, return_exceptions=True)

    server = await asyncio.start_server(connect, "127.0.0.1", port)
    print("ready")
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
