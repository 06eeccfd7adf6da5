"""What the FastAPI gate has to know of the insides of FastAPI and Starlette."""
