import datetime as dt
import decimal
import enum
import json
import pathlib
from ipaddress import IPv4Address
from typing import Any, Literal

import attrs
import pytest

import zlink_trio as zl


class Level(enum.Enum):
    INFO = "info"
    DEBUG = "debug"


@attrs.frozen
class Database:
    url: str
    pool_size: int = attrs.field(default=4, validator=attrs.validators.gt(0))


@attrs.frozen
class Server:
    port: int
    database: Database
    debug: bool = False
    level: Level = Level.INFO
    peers: list[str] = attrs.Factory(list)
    limits: dict[str, int] = attrs.Factory(dict)
    cache: Database | None = None


BASE = {"server": {"port": 80, "database": {"url": "db"}, "peers": ["a", "b"]}}


def base():
    return zl.Config().load_mapping(BASE, source="base")


def problems(config, cls=Server, **options):
    with pytest.raises(zl.ConfigurationError) as caught:
        config.bind("server", cls, **options)
    return list(caught.value.problems)


def test_the_last_source_wins_key_by_key(tmp_path):
    (tmp_path / "a.json").write_text('{"Server": {"limits": {"Chat.Lines": 1, "b": 2}}}')
    (tmp_path / "b.toml").write_text('[server]\nport = 81\npeers = ["c"]\nlevel = "debug"')
    environ = {
        "APP_SERVER__PORT": "82",
        "APP_SERVER__DATABASE__POOL_SIZE": " 8\r",
        "APP_SERVER__LIMITS__CHAT.LINES": "3",
        "OTHER_SERVER__PORT": "1",
    }
    config = base().load_json(tmp_path / "a.json").load_toml(tmp_path / "b.toml")
    config.load_env("APP_", environ).load_cli(["run", "--server.port", "83", "--server.debug"])
    assert config.bind("server", Server) == Server(
        83, Database("db", 8), True, Level.DEBUG, ["c"], {"Chat.Lines": 3, "b": 2}
    )


@pytest.mark.parametrize(
    ("arguments", "field", "value"),
    [
        (["--server.peers=x, y"], "peers", ["x", "y"]),
        (["--server.peers=x,1", "--server.peers=y"], "peers", ["x,1", "y"]),
        (['--server.peers=["x,y"]'], "peers", ["x,y"]),
        (["--server.peers=[::1]:80,[::2]:80"], "peers", ["[::1]:80", "[::2]:80"]),
        (["--server.peers="], "peers", []),
        (["--server.peers.1=z"], "peers", ["a", "z"]),
        (['--server.limits={"a": 1}'], "limits", {"a": 1}),
        (["--server.level=DEBUG"], "level", Level.DEBUG),
        (["--server.debug=Yes", "--", "--server.debug=no"], "debug", True),
        (["--server.port", "-1"], "port", -1),
        (["--server.database.pool-size=2"], "database", Database("db", 2)),
        (["--server.cache.url=007"], "cache", Database("007")),
    ],
)
def test_text_takes_the_type_of_its_field(arguments, field, value):
    assert getattr(base().load_cli(arguments).bind("server", Server), field) == value


def test_every_bad_value_is_named_with_its_source_and_without_its_text():
    config = zl.Config().load_mapping({"server.peers": ["a", 5.5]}, source="base.json")
    config.load_env("APP", {"APP_SERVER__PORT": "hunter2"}).load_cli(["--server.debug=maybe"])
    assert problems(config) == [
        "setting server.port (from environment variable APP_SERVER__PORT): expected int",
        "setting server.database.url: is required, and no source sets it",
        "setting server.debug (from option --server.debug): expected bool",
        "setting server.peers.1 (from base.json): expected str",
    ]


def test_a_validator_s_refusal_names_key_and_source():
    assert problems(base().load_cli(["--server.database.poolSize=0"])) == [
        "setting server.database.pool_size (from option --server.database.poolSize): must be > 0: 0"
    ]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"port": {"a": 1}}, "expected int"),
        ({"port": 1.5}, "expected int"),
        ({"database": ["a"]}, "expected object"),
        ({"database": "db"}, "expected object"),
        ({"peers.5": "x"}, "without a gap"),
    ],
)
def test_a_value_of_the_wrong_form(values, reason):
    (problem,) = problems(base().load_mapping({"server": values}, source="x"))
    assert "(from x)" in problem
    assert problem.endswith(reason)


def test_a_misspelled_key_is_reported(caplog):
    config = base().load_cli(["--server.debgu"])
    assert not config.bind("server", Server).debug
    assert "did you mean debug?" in caplog.text
    assert "server.debgu" in problems(config, strict=True)[0]


def test_single_values(tmp_path):
    (tmp_path / "c.toml").write_text('day = 2030-01-02\nprice = 1.5\nid = 7\ndir = "a"\nn = "3"')
    config = base().load_toml(tmp_path / "c.toml")
    assert config.get("day", dt.date) == dt.date(2030, 1, 2)
    assert config.get("price", decimal.Decimal) == decimal.Decimal("1.5")
    assert (config.get("id", zl.Int64), config.get("n", int)) == (7, 3)
    assert config.get("dir", pathlib.Path) == pathlib.Path("a")
    assert config.get("server", dict[str, Any]) == BASE["server"]
    assert (config.get("server.database.URL"), config.get("server.port")) == ("db", "80")
    assert config.get("absent", int, default=5) == 5
    with pytest.raises(zl.ConfigurationError, match="absent: is required"):
        config.get("absent")


def test_a_union_is_picked_by_its_tag():
    @attrs.frozen
    class Disk:
        kind: Literal["disk"]

    @attrs.frozen
    class Cloud:
        kind: Literal["cloud"]
        shards: int

    config = zl.Config().load_env("A_", {"A_STORE__KIND": "cloud", "A_STORE__SHARDS": "2"})
    assert config.bind("store", Disk | Cloud) == Cloud("cloud", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    text = json.dumps({"name": "é"}, indent=2, ensure_ascii=False)
    (tmp_path / "c.json").write_text(text, encoding, newline="\r\n")
    assert zl.Config().load_json(tmp_path / "c.json").get("name") == "é"


def test_toml_saved_on_windows(tmp_path):
    (tmp_path / "c.toml").write_text('name = """é\nb"""\n', "utf-8-sig", newline="\r\n")
    assert zl.Config().load_toml(tmp_path / "c.toml").get("name") == "é\nb"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("c.json", b'{\n"a": 1,\n"b"}', "not valid JSON.*line 3"),
        ("c.json", b"[]", "must hold one object"),
        ("c.toml", b"a = \n", "not valid TOML.*line 1"),
        ("c.toml", 'a = "é"'.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_even_if_optional(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    load = getattr(zl.Config(), f"load_{name[2:]}")
    with pytest.raises(zl.ConfigurationError, match=f"{name}.*{words}"):
        load(tmp_path / name, optional=True)


def test_a_missing_file_fails_unless_optional(tmp_path):
    assert "a" not in zl.Config().load_json(tmp_path / "no.json", optional=True)
    with pytest.raises(zl.ConfigurationError, match=r"cannot read .*no\.json"):
        zl.Config().load_json(tmp_path / "no.json")


def test_the_environment_s_name(monkeypatch):
    monkeypatch.delenv("ZLINK_ENVIRONMENT", raising=False)
    assert zl.Config().environment == "production"
    monkeypatch.setenv("ZLINK_ENVIRONMENT", "Staging")
    assert zl.Config().is_environment("staging")
    assert zl.Config().use_environment("test").environment == "test"


async def test_a_section_is_injected_and_a_bad_one_stops_the_start():
    app = zl.App()
    app.config().add_section("server.database", Database).load_mapping(BASE)
    async with app.running():
        assert app.get(Database) == Database("db")
    app = zl.App()
    app.config().add_section("server", Server)
    with pytest.raises(zl.ConfigurationError, match=r"server\.port: is required"):
        await app.run()


async def test_a_section_may_use_a_type_added_to_the_codecs():
    @attrs.frozen
    class Network:
        gateway: IPv4Address
        peers: list[IPv4Address]

    app = zl.App()
    app.config().add_section("net", Network)
    app.config().load_env("X_", {"X_NET__GATEWAY": "10.0.0.1", "X_NET__PEERS": "10.0.0.2,10.0.0.3"})
    app.add_zlink_framework(
        lambda options: options.codecs().add_type(IPv4Address, str, encode=str, decode=IPv4Address)
    )
    async with app.running():
        first = IPv4Address("10.0.0.1")
        assert app.get(Network) == Network(first, [first + 1, first + 2])
    with pytest.raises(zl.ConfigurationError, match=r"setting net\.gateway \(from option"):
        app.config().load_cli(["--net.gateway=nowhere"]).bind("net", Network)


def test_a_json_key_that_appears_twice_is_refused(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text('{"server": {"port": 1}, "server": {"name": "a"}}')
    with pytest.raises(zl.ConfigurationError, match="the key 'server' appears twice"):
        zl.Config().load_json(path)


def test_a_variable_with_one_underscore_for_two_is_named(caplog):
    @attrs.frozen
    class Web:
        max_size: int = 1

    config = zl.Config().load_env("GAME_", {"GAME_WEB_MAX_SIZE": "2", "GAME_OTHER": "3"})
    assert config.bind("web", Web, strict=True) == Web(1)
    [warning] = caplog.messages
    assert "GAME_WEB_MAX_SIZE does not set web.max_size" in warning


@pytest.mark.parametrize("source", ["json", "toml", "env"])
def test_numbers_keep_every_digit_that_their_field_can_hold(tmp_path, source):
    @attrs.frozen
    class Shop:
        limit: decimal.Decimal
        share: float
        extra: list[Any]

    values = {"limit": "12345678901234567.890", "share": "0.1", "extra": f"[{2**64 + 1}, 0.5]"}
    as_json = "{" + ",".join(f'"{key}": {text}' for key, text in values.items()) + "}"
    config, file = zl.Config(), tmp_path / "settings"
    if source == "env":
        config.load_env("APP_", {"APP_SHOP": as_json})
    elif source == "json":
        file.write_text(f'{{"shop": {as_json}}}')
        config.load_json(file)
    else:
        file.write_text("".join(f"shop.{key} = {text}\n" for key, text in values.items()))
        config.load_toml(file)
    expected = Shop(decimal.Decimal(values["limit"]), 0.1, [2**64 + 1, 0.5])
    assert repr(config.bind("shop", Shop)) == repr(expected)
