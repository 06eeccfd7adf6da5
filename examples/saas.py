"""An API with plans. Serve it with: uvicorn saas:app --workers 4"""

import os
import secrets
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from sluicegate import Decision
from sluicegate.fastapi import Gate
from sluicegate.keys import everyone

PLANS = {
    "free": "10/minute; 10k/month; 2 concurrent",
    "pro": "100/minute; 1M/month; 20 concurrent",
    "enterprise": "2,000/minute",
}
PLAN_OF_KEY = {f"{plan}-key": plan for plan in PLANS}  # Stands for your database.
REFUSALS = {"de": "Zu viele Anfragen.", "fr": "Trop de requêtes."}


def translated(request: Request, decision: Decision) -> Response | None:
    language = request.headers.get("accept-language", "")[:2].lower()
    if language not in REFUSALS:
        return None
    body = {"title": REFUSALS[language], "status": 429, "detail": decision.rule}
    return JSONResponse(body, 429, {"Content-Language": language}, "application/problem+json")


app = FastAPI()
# Monthly quotas need a store that outlives the workers.
gate = Gate(app, store=os.environ.get("SLUICEGATE_STORE", "shared://saas"), on_limit=translated)
gate.limit("5000/minute", key=everyone, name="global")(app)
gate.limit("2500/minute", name="address")(app)  # This one counts made-up keys too.


async def api_key(x_api_key: Annotated[str, Header()]) -> str:
    if x_api_key not in PLAN_OF_KEY:
        raise HTTPException(401, "Unknown API key")
    return x_api_key


async def plan_rate(key: Annotated[str, Depends(api_key)]) -> str:
    return PLANS[PLAN_OF_KEY[key]]


by_plan = gate.limit(Depends(plan_rate), key=Depends(api_key), name="plan")


@app.get("/search")
@by_plan
async def search(q: str = "") -> dict[str, str]:
    return {"q": q}


@app.post("/login")
@gate.limit("5/15 minutes", count_if=lambda status: status == 401, name="log-ins")
async def log_in(password: Annotated[str, Body(embed=True)]) -> str:
    if not secrets.compare_digest(password.encode(), b"example"):
        raise HTTPException(401, "Wrong password")
    return "welcome"


@app.post("/complete")
@by_plan
@gate.limit("1000/minute", key=Depends(api_key), cost=100, name="tokens")
async def complete(words: Annotated[int, Body(embed=True, ge=0, le=10_000)]) -> StreamingResponse:
    reservation = gate.reservation("tokens")

    async def generate() -> AsyncIterator[str]:
        sent = 0
        try:
            while sent < words:
                sent += 1
                yield "word "
        finally:
            reservation.settle(sent)

    return StreamingResponse(generate(), media_type="text/plain")
