"""Middleware, CORS and trusted proxies."""

import contextlib
from collections.abc import AsyncIterator

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.support.web import request, serve_http


class Journal:
    def __init__(self) -> None:
        self.lines = []


class Outer:
    def __init__(self, journal: Journal) -> None:
        self._note = journal.lines.append

    def before(self, context: zl.HttpContext) -> None:
        self._path = context.path
        self._note("outer before")

    def after(self, context: zl.HttpContext) -> None:
        self._note(f"outer after {context.response_status} {type(context.error).__name__}")
        context.response_header("X-Path", self._path).response_header("x-from", "outer")


class Auth:
    async def before(self, context: zl.HttpContext, journal: Journal) -> zl.HttpResponse | None:
        await trio.lowlevel.checkpoint()
        journal.lines.append("auth before")
        match context.state.setdefault("user", context.request_headers.get("x-user")):
            case None:
                context.json_response(401, '{"error":"who"}')
            case "guest":
                return zl.HttpResponse(302).header("Location", "/login")
            case "banned":
                raise zl.Rejected("banned")

    async def after(self, journal: Journal) -> None:
        journal.lines.append("auth after")


class Inner:
    def before(self, journal: Journal) -> None:
        journal.lines.append("inner before")


@attrs.frozen
class Page:
    number: int


async def show(page: Page, http: zl.HttpRequest, journal: Journal) -> zl.HttpResponse:
    journal.lines.append("handler")
    return zl.HttpResponse(body=f"{http.state['user']} {1 // page.number}").header("X-From", "me")


BEFORE = ["outer before", "auth before", "inner before"]


@pytest.mark.parametrize(
    ("user", "path", "status", "steps", "error"),
    [
        ("ann", "/1", 200, [*BEFORE, "handler", "auth after"], "NoneType"),
        ("ann", "/0", 500, [*BEFORE, "handler", "auth after"], "ZeroDivisionError"),
        ("ann", "/a/b", 404, [*BEFORE, "auth after"], "NotFound"),
        (None, "/unreadable", 401, [*BEFORE[:2], "auth after"], "NoneType"),
        ("guest", "/1", 302, [*BEFORE[:2], "auth after"], "NoneType"),
        ("banned", "/1", 403, BEFORE[:2], "Rejected"),
    ],
)
async def test_hooks_run_in_order_and_unwind_in_reverse(
    web_server, user, path, status, steps, error
):
    async with web_server(
        lambda http: http.use(Outer).use(Auth()).use(Inner).map_get("/{number}", show),
        lambda options: options.services().add_singleton(Journal),
    ) as web:
        reply = await web.client.get(path, headers={"X-User": user} if user else {})
        assert web.app.get(Journal).lines == [*steps, f"outer after {status} {error}"]
    assert reply.status_code == status
    assert (reply.headers["x-path"], reply.headers["x-from"]) == (path, "outer")
    assert status != 200 or reply.text == "ann 1"


async def test_a_hook_that_returns_its_refusal_in_another_form_lets_nothing_in(caplog):
    class Guard:
        def before(self, context: zl.HttpContext) -> object:
            return {"/false": False, "/error": zl.HttpError(401), "/chain": context}[context.path]

    async with serve_http(lambda http: http.use(Guard)) as web:
        for path, status in [("/false", 500), ("/error", 500), ("/chain", 404)]:
            assert (await web.client.get(path)).status_code == status
    assert "a hook returned HttpError; return None or a zl.HttpResponse, or raise" in caplog.text


async def test_each_request_has_its_own_middleware_and_state(web_server):
    arrived, both = [], trio.Event()

    async def meet(http: zl.HttpRequest) -> zl.HttpResponse:
        arrived.append(http)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return zl.HttpResponse(body=http.state["user"])

    async with web_server(
        lambda http: http.use(Outer).use(Auth).map_get("/{name}", meet),
        lambda options: options.services().add_singleton(Journal),
    ) as web:
        clients = {name: await web.connect() for name in ("ann", "bob")}
        for name, client in clients.items():
            await client.send(request(f"GET /{name}", f"X-User: {name}"))
        for name, client in clients.items():
            reply = await client.reply()
            assert (reply.body.decode(), reply.headers["x-path"]) == (name, f"/{name}")


async def test_middleware_sees_the_path_that_the_router_matched(web_server):
    class Guard:
        def before(self, context: zl.HttpContext) -> None:
            if context.path.startswith("/admin/"):
                raise zl.Rejected(context.route)

    async def secret() -> str:
        return "secret"

    async with web_server(lambda http: http.use(Guard).map_get("/admin/keys", secret)) as web:
        for target in ("/admin/keys", "/%61dmin/keys", "HTTP://test/admin/keys"):
            assert (await web.ask(request(f"GET {target}"))).json()["message"] == "/admin/keys"


async def test_after_hooks_may_replace_an_error_or_fail_themselves(web_server):
    class Translate:
        def after(self, context: zl.HttpContext) -> None:
            if isinstance(context.error, KeyError):
                context.json_response(422, {"missing": context.error.args[0]})

    class Breaks:
        def after(self, context: zl.HttpContext) -> None:
            context.state["x"]

    async def fine() -> str:
        return "fine"

    async with web_server(lambda http: http.use(Translate).use(Breaks).map_get("/", fine)) as web:
        reply = await web.client.get("/")
    assert (reply.status_code, reply.json()) == (422, {"missing": "x"})


class Transaction:
    user = "nobody"


@pytest.mark.parametrize(
    ("number", "status", "ending"), [(1, 200, "commit"), (0, 500, "rollback"), (-1, 409, "commit")]
)
async def test_one_scope_is_shared_and_closed_before_the_reply(web_server, number, status, ending):
    endings = []

    @contextlib.asynccontextmanager
    async def begin() -> AsyncIterator[Transaction]:
        try:
            yield Transaction()
        except ZeroDivisionError:
            endings.append("rollback")
            raise
        endings.append("commit")
        if number < 0:
            raise zl.AlreadyExists("a conflict at the commit")

    class LogIn:
        def __init__(self, transaction: Transaction) -> None:
            self._transaction = transaction

        def before(self) -> None:
            self._transaction.user += " logged in"

    async def work(page: Page, transaction: Transaction) -> str:
        return f"{transaction.user} {1 // page.number}"

    async with web_server(
        lambda http: http.use(LogIn).map_get("/{number}", work),
        lambda options: options.services().add_scoped(Transaction, begin),
    ) as web:
        for count in (1, 2):
            reply = await web.client.get(f"/{number}")
            assert (reply.status_code, endings) == (status, [ending] * count)
            assert status != 200 or reply.json() == "nobody logged in 1"


async def hello() -> zl.HttpResponse:
    return zl.HttpResponse(headers={"Vary": "Accept"})


def cors_of(reply):
    prefix = "access-control-"
    return {k.removeprefix(prefix): v for k, v in reply.headers.items() if k.startswith(prefix)}


async def test_cors_admits_only_the_listed_origins(web_server):
    cors = zl.Cors(["HTTPS://Game.example:443/"], headers=["X-Token"], credentials=True)
    ours = {"Origin": "https://game.example"}
    asks = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "x-token"}
    granted = {
        "allow-origin": "https://game.example",
        "allow-credentials": "true",
        "expose-headers": "X-Correlation-Id",
    }
    async with web_server(lambda http: http.use(cors).map_get("/", hello)) as web:
        reply = await web.client.get("/", headers=ours)
        assert (cors_of(reply), reply.headers["vary"]) == (granted, "Accept, Origin")
        assert cors_of(await web.client.get("/absent", headers=ours)) == granted
        reply = await web.client.options("/", headers=ours | asks)
        assert reply.status_code == 204
        assert cors_of(reply) == granted | {
            "allow-methods": "GET, HEAD, POST, PUT, PATCH, DELETE",
            "allow-headers": "x-token",
            "max-age": "600",
        }
        stranger = {"Origin": "https://game.example.other.example"}
        assert cors_of(await web.client.get("/", headers=stranger)) == {}
        for change in (
            stranger,
            {"Access-Control-Request-Method": "TRACE"},
            {"Access-Control-Request-Headers": "x-token, x-other"},
        ):
            reply = await web.client.options("/", headers=ours | asks | change)
            assert (reply.status_code, cors_of(reply)) == (403, {})


async def test_cors_for_any_origin_never_carries_credentials():
    async with serve_http(lambda http: http.use(zl.Cors("*")).map_get("/", hello)) as web:
        assert cors_of(await web.client.get("/"))["allow-origin"] == "*"
    with pytest.raises(zl.ConfigurationError, match="list the origins"):
        zl.Cors(["*"], credentials=True)
    with pytest.raises(zl.ConfigurationError, match="no scheme"):
        zl.Cors(["game.example"])


@pytest.mark.parametrize(
    ("trusted", "chain", "expected"),
    [
        ([], "192.0.2.1", "http 127.0.0.1"),
        (["10.0.0.0/8"], "192.0.2.1", "http 127.0.0.1"),
        (["127.0.0.1"], "192.0.2.9, 192.0.2.1", "https 192.0.2.1"),
        (["127.0.0.1", "10.0.0.0/8"], "192.0.2.9,192.0.2.1:80, 10.1.1.1", "https 192.0.2.1"),
        (["127.0.0.0/8"], "[2001:db8::1]:80, ::ffff:127.0.0.2", "https 2001:db8::1"),
        (["127.0.0.1"], "192.0.2.9, <script>", "https 127.0.0.1"),
    ],
)
async def test_forwarded_headers_count_only_from_trusted_proxies(trusted, chain, expected):
    async def who(http: zl.HttpRequest) -> zl.HttpResponse:
        return zl.HttpResponse(body=f"{http.scheme} {http.client_address}")

    headers = {"X-Forwarded-For": chain, "X-Forwarded-Proto": "https"}
    async with serve_http(lambda http: http.trust_proxies(*trusted).map_get("/", who)) as web:
        assert (await web.client.get("/", headers=headers)).text == expected


async def test_cors_keeps_what_a_handler_exposes(web_server):
    async def page(context: zl.HttpContext) -> None:
        context.response_header("Access-Control-Expose-Headers", "X-Total")

    async with web_server(lambda http: http.use(zl.Cors(["*"])).map_get("/", page)) as web:
        reply = await web.client.get("/", headers={"Origin": "https://game.example"})
    assert reply.headers["access-control-expose-headers"] == "X-Total, X-Correlation-Id"
