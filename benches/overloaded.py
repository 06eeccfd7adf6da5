"""An app that can bear 200 requests a second, for operations.py to overload."""

import asyncio
import os

from fastapi import FastAPI

from sluicegate import Adaptive
from sluicegate.fastapi import Gate
from sluicegate.keys import everyone

app = FastAPI()
gate = Gate(app, adaptive=Adaptive(latency=0.1) if os.environ["ADAPTIVE"] else None)
connections = asyncio.Semaphore(4)


@app.get("/")
@gate.limit("1000/second burst 50", key=everyone)
async def query() -> None:
    async with connections:
        await asyncio.sleep(0.02)
