from pathlib import Path

import pytest

from moescope.errors import MoescopeError
from moescope.settings.live import LiveSettings
from moescope.settings.sources import load_settings


@pytest.fixture
def config(tmp_path):
    return tmp_path / "settings.yaml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text("profile: fixed\nlisten: a:1\nwindow_seconds: 5\nconditions: {overflow: 0.2, elbi: 0.1}\n")
    monkeypatch.setenv("MOESCOPE_LISTEN", "b:2")
    monkeypatch.setenv("MOESCOPE_WINDOW_SECONDS", "7")
    monkeypatch.setenv("MOESCOPE_CONDITIONS__ELBI", "0.3")
    monkeypatch.setenv("MOESCOPE_AUTO", "tau, bias")
    settings = load_settings({"listen": "c:3", "profile": None}, config)
    assert (settings.profile, settings.window_seconds, settings.listen) == ("fixed", 7, "c:3")
    assert (settings.conditions.overflow, settings.conditions.elbi, settings.auto) == (0.2, 0.3, ("tau", "bias"))


def test_a_file_from_windows_reads_like_a_clean_one(config):
    config.write_bytes(b"\xef\xbb\xbf# settings\r\n\r\nprofile: fixed \r\nwhat_if_devices: 8.0\r\nconditions:\r\n")
    settings = load_settings({}, config)
    assert (settings.profile, settings.what_if_devices) == ("fixed", 8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"profil: fixed", "profil: there is no such setting"),
        (b"conditions: {overflow: 5}", "conditions.overflow: .* less than or equal to 1"),
        (b"window_seconds: .nan", "window_seconds"),
        (b"listen: nowhere", "HOST:PORT"),
        (b"auto: [everything]", "auto"),
        (b"profile: fixed\nprofile: adaptive", "profile is set twice"),
        (b"conditions:\n\toverflow: 0.1", "line 2"),
        (b"window_seconds: 2027-13-45", "not valid YAML"),
        (b"- fixed", "name: value"),
        ("profile: fixed".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(config, content, cause):
    config.write_bytes(content)
    with pytest.raises(MoescopeError, match=cause):
        load_settings({}, config)


def test_a_bad_token_is_not_repeated_in_the_error(monkeypatch):
    monkeypatch.setenv("MOESCOPE_TOKEN", "two words")
    with pytest.raises(MoescopeError, match="token") as refusal:
        load_settings({})
    assert "two words" not in str(refusal.value)


def test_changes_are_taken_up_and_a_bad_one_leaves_the_last_good_settings(config, tmp_path):
    token = tmp_path / "token"
    token.write_text("first\n")
    config.write_text(f"token_file: {token}\nprofile: fixed")
    live = LiveSettings({}, config)
    assert live.token == "first"
    token.write_text("second")
    live.refresh()
    config.write_text("profile: wrong")
    live.refresh()
    assert (live().profile, live.token) == ("fixed", "second") and "profile" in live.problem
    config.write_text("{}")
    live.refresh()
    assert (live().profile, live.token, live.problem) == ("adaptive", None, None)


def test_keep_going_starts_on_bad_settings_and_keeps_the_good_ones(config, monkeypatch, tmp_path):
    config.write_text("profile: wrong")
    monkeypatch.setenv("MOESCOPE_WINDOW_SECONDS", "-1")
    monkeypatch.setenv("MOESCOPE_LISTEN", "127.0.0.1:1234")
    live = LiveSettings({"dir": tmp_path}, config, keep_going=True)
    assert (live().profile, live().window_seconds, live().dir, live().listen) == (
        "adaptive",
        60,
        tmp_path,
        "127.0.0.1:1234",
    )
    assert "window_seconds" in live.problem


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config.write_text(f"token_file: {config.parent}/tokn"), "tokn"),
        (lambda config: config.write_text(f"token_file: {config}\nprofile: fixed"), "a token is"),
        (lambda config: config.write_text(""), "is empty"),
        (lambda config: config.write_text("\n"), "is empty"),
        (lambda config: config.unlink(), "missing"),
    ],
)
def test_a_change_that_is_refused_changes_nothing(config, change, cause, keep_going):
    (token := config.with_name("token")).write_text("secret")
    config.write_text(good := f"token_file: {token}\ncontroller: {{frozen: true}}")
    live = LiveSettings({}, config, keep_going=keep_going)
    before = live()
    change(config)
    for _ in range(2):
        live.refresh()
        assert (live(), live.token) == (before, "secret") and cause in live.problem
    config.write_text(good)
    live.refresh()
    assert live.problem is None


def test_a_refused_config_is_taken_up_once_its_token_file_appears(config):
    config.write_text("{}")
    live = LiveSettings({}, config)
    config.write_text(f"token_file: {config.parent}/later")
    live.refresh()
    config.with_name("later").write_text("secret")
    live.refresh()
    assert (live.token, live.problem) == ("secret", None)


def test_a_file_that_is_still_being_written_is_not_taken_up(config, monkeypatch):
    config.write_text(whole := "profile: fixed\ncontroller: {frozen: true}\n")
    live = LiveSettings({}, config)
    config.write_text("profile: fixed\n")
    monkeypatch.setattr("time.sleep", lambda _: config.write_text(whole))
    live.refresh()
    assert live().controller.frozen


def test_every_path_may_start_at_home(config, monkeypatch):
    monkeypatch.setenv("HOME", str(config.parent))
    config.write_text("dir: ~/a\ntoken_file: ~/a\nstate_dir: ~/a\nbaseline: ~/a\ncontroller: {bias_file: ~/a}")
    found = load_settings({}, Path("~", config.name))
    paths = {found.dir, found.token_file, found.state_dir, found.baseline, found.controller.bias_file}
    assert paths == {config.with_name("a")}
