"""What rdmad adds to SGLang's HTTP server."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from sglang.srt.plugins import load_plugins

from rdmad.sglang import _NAME, _is_enabled


class _PluginLoader:
    """The process that unpickles this loads SGLang's plug-ins."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return load_plugins, ()


def share_with_workers(write: Callable[..., Any], ports: Any, args: Any, info: Any) -> Any:
    """Makes HTTP workers load plug-ins. Before SGLang 1.0, a worker process would load none."""
    return write(ports, args, {**info, _NAME: _PluginLoader()} if _is_enabled(args) else info)


def is_running(http_server: Any) -> bool:
    """Whether the app has started. Only a worker's has, when it makes its `TokenizerManager`."""
    return http_server.app.middleware_stack is not None


def call_at_start(http_server: Any, action: Callable[[], None]) -> None:
    """Calls `action` on the server's event loop, now or when the server starts."""
    if is_running(http_server):
        action()
        return
    router = http_server.app.router
    usual = router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with usual(app) as state:
            action()
            yield state

    router.lifespan_context = lifespan


def watch_relabelling(http_server: Any, note: Callable[[Any], None]) -> None:
    """Passes /update_weight_version's calls to `note`. Before 1.0, it tells no scheduler."""
    routes = http_server.app.routes
    (route,) = (each for each in routes if getattr(each, "path", "") == "/update_weight_version")

    @functools.wraps(route.endpoint)
    async def relabel(obj: Any, request: Any) -> Any:
        note(obj)
        return await route.endpoint(obj, request)

    route.dependant.call = relabel


def add_update_route(http_server: Any, update: Callable[..., Awaitable[tuple[bool, str]]]) -> None:
    """Adds /plugin_weight_update, which releases before 1.0 lack.

    Their HTTP workers check no API key, so a worker does not get the route.
    """
    if is_running(http_server):
        return

    async def handle(body: dict[str, Any]) -> Any:
        success, message = False, f"there is no handler {body.get('handler')!r}; give {_NAME!r}"
        if body.get("handler") == _NAME:
            success, message = await update(lambda: body.get("payload", {}), body.get)
        reply = {"success": success, "message": message}
        return http_server.ORJSONResponse(reply, status_code=200 if success else 400)

    # As in releases that have the route.
    guard = http_server.auth_level(http_server.AuthLevel.ADMIN_FORCE)
    http_server.app.post("/plugin_weight_update")(guard(handle))
