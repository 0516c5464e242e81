"""Codex's config.toml gets our two lines, and is afterwards as it was, or as the user has made it since."""

import os

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.service import ServiceError, config_lines
from mitmcodex.service.config_lines import added, moved, ours, parsed, removed
from mitmcodex.service.settings import Settings, urls

PORT = 23456
GATEWAY = "https://gateway.example/v1"
LINE = f'openai_base_url = "{GATEWAY}"  # ask ops\n'
SETTINGS = Settings(port=PORT, python="python", manager="none", codex_home=".", replaced={"openai_base_url": GATEWAY})
TOP = [
    "# café \u2028 note\n",
    "\n",
    'model = "gpt-5.5"\n',
    'developer_instructions = """\nopenai_base_url = "http://in.a.string"\n[table]\n"""\n',
    "  'chatgpt_base_url'='''\nhttps://side.example/backend-api/'''\n",
    "limit = nan\n",
    LINE,
]
TABLES = ["", '[projects."/a b"]\ntrust_level = "trusted"\n', '[profiles.work]\nchatgpt_base_url = "http://profile"\n']


@given(
    st.lists(st.sampled_from(TOP), unique=True),
    st.sampled_from(TABLES),
    st.sampled_from(["", "\ufeff", "#:schema config.json\n"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_any_layout_points_at_the_proxy_and_comes_back_whole(top, tables, start, newline, is_cut):
    text = (start + "".join(top) + tables).replace("\n", newline)
    text = text.removesuffix(newline) if is_cut else text
    pointed = added(text, PORT)
    assert repr(sorted(parsed(pointed).items())) == repr(sorted((parsed(text) | urls(PORT)).items()))
    assert pointed.startswith(start.strip()) or text == start.strip()
    assert newline not in text or "\n" not in pointed.replace(newline, "")
    assert removed(pointed, None) == text
    elsewhere = moved(pointed, PORT, 24000)
    assert (ours(elsewhere), removed(elsewhere, None)) == (urls(24000), text)


def first_line(text):
    return text.splitlines(keepends=True)[0]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda text: f'model = "x"\n{text}[tui]\n', f'model = "x"\n{LINE}[tui]\n'),
        (lambda text: text.replace(first_line(text), ""), LINE),
        (lambda text: text.replace(" = ", "=").replace('"', "'"), LINE.replace(" = ", "=").replace('"', "'")),
        (lambda text: text.replace("\n", "\r\n"), LINE.replace("\n", "\r\n")),
        (lambda text: text.replace("\n", " mine\n", 1), f"# mine\n{LINE}"),
        (lambda text: text + "broken = [\n", f"{LINE}broken = [\n"),
        (lambda text: tomlkit.dumps(parsed(text)), f'openai_base_url = "{GATEWAY}"\n'),
        (
            lambda text: text.replace(f":{PORT}/", ":9/"),
            f'openai_base_url = "http://127.0.0.1:9/backend-api/codex"\n# {LINE}',
        ),
    ],
    ids=["added", "deleted", "reformatted", "crlf", "remark", "broken", "rewritten", "another url"],
)
def test_what_the_user_has_changed_since_stays(edit, expected):
    assert removed(edit(added(LINE, PORT)), SETTINGS) == expected


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_and_the_mode_stay(config, tmp_path, link):
    (real := tmp_path / "dotfile.toml").write_bytes(b"# old and longer\n")
    real.chmod(0o640)
    link(real, config)
    config_lines.write(config, "# new\n")
    assert (real.read_bytes(), real.stat().st_mode & 0o777, config.samefile(real)) == (b"# new\n", 0o640, True)
    assert [path.name for path in config.parent.iterdir()] == ["config.toml"]
    real.chmod(0o444)
    with pytest.raises(ServiceError, match=r"is read-only"):
        config_lines.write(config, "")
