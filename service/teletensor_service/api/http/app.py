"""Puts the routes together, and answers the probes."""

from importlib import metadata
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request

from teletensor_proto.errors import UnavailableError

from ...sessions import Registry
from ..calls import TensorCalls
from . import models, op_routes, openapi, problems, session_routes, tensor_routes
from .dependencies import calls_of, refuse_unknown_query

_router = APIRouter(tags=["server"])


@_router.get("/healthz")
async def health() -> models.Status:
    """Whether the process answers."""
    return models.Status(status="ok")


@_router.get("/readyz")
async def readiness(request: Request) -> models.Status:
    """Whether the server takes work; 503 if not."""
    if not calls_of(request).registry.ready:
        raise UnavailableError("the server is not taking work")
    return models.Status(status="ready")


@_router.get("/v1/stats", response_model=models.Stats)
async def stats(request: Request) -> dict[str, Any]:
    """Memory and handles on each device."""
    return await calls_of(request).registry.report()


def create_app(registry: Registry) -> FastAPI:
    app = FastAPI(
        title="teletensor",
        summary="Create tensors on the server, run ops on them, read them and free them.",
        version=metadata.version("teletensor"),
        responses=openapi.PROBLEMS,
        redoc_url=None,
        # curl shows a redirect as silence.
        redirect_slashes=False,
        dependencies=[Depends(refuse_unknown_query)],
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.calls = TensorCalls(registry)
    for router in (session_routes.router, tensor_routes.router, op_routes.router, _router):
        app.include_router(router)
    problems.install(app)
    openapi.add_request_schemas(app)
    return app
