"""Serve a folder on loopback, with a delay before each answer.

server.py FOLDER PORT SECONDS
"""

import asyncio
import sys

from aiohttp import web

folder, port, delay = sys.argv[1:]


@web.middleware
async def latency(request: web.Request, handler: web.RequestHandler) -> web.StreamResponse:
    await asyncio.sleep(float(delay))
    return await handler(request)


application = web.Application(middlewares=[latency])
application.router.add_static("/", folder)
web.run_app(application, host="127.0.0.1", port=int(port), print=None)
