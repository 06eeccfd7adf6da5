"""A small API. Serve it with: uvicorn api:app --workers 4"""

from fastapi import FastAPI

from sluicegate.fastapi import Gate

app = FastAPI()
gate = Gate(app, default="100/minute")


@app.get("/search")
@gate.limit("5/minute")
async def search(q: str = "") -> dict[str, str]:
    return {"q": q}


@app.get("/health")
@gate.exempt
async def health() -> str:
    return "ok"
