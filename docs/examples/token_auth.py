"""Bearer tokens checked by middleware, which tells handlers who is calling.

API_TOKENS__ADA=a-long-random-text python token_auth.py --port 8080
curl -H 'Authorization: Bearer a-long-random-text' localhost:8080/me
"""

import hmac

import attrs
import trio

import zlink_trio as zl

OPEN_ROUTES = {"/ready"}


@attrs.frozen
class Settings:
    tokens: dict[str, str] = attrs.field(repr=False)  # By user.
    port: int = 8080


@attrs.define
class Caller:
    """Scoped: the middleware and the handler of one request get the same one."""

    name: str = ""


class RequireToken:
    def __init__(self, settings: Settings, caller: Caller) -> None:
        self._tokens = settings.tokens
        self._caller = caller

    def before(self, context: zl.HttpContext) -> zl.HttpResponse | None:
        if context.route in OPEN_ROUTES:
            return None
        scheme, _, offered = context.request_headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and offered.strip():
            for name, token in self._tokens.items():
                if hmac.compare_digest(offered.strip().encode(), token.encode()):
                    self._caller.name = name
                    return None
        return zl.HttpResponse(status=401, headers={"WWW-Authenticate": "Bearer"})


async def me(caller: Caller) -> Caller:
    return caller


def configure(options: zl.Options) -> None:
    settings = options.config().bind("", Settings)
    options.services().add_singleton(settings).add_scoped(Caller)
    http = options.http().listen(f"http://127.0.0.1:{settings.port}").use(RequireToken)
    http.map_get("/me", me).map_readiness("/ready")


if __name__ == "__main__":
    app = zl.App()
    app.config().load_env("API_").load_cli()
    app.add_zlink_framework(configure)
    raise SystemExit(trio.run(app.run))
