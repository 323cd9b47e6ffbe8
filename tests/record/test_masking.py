"""The two maskers, Python's and the recorder's, against one table and against each other."""

import argparse
import ast
import inspect
import random

import pytest

from tapeline import _native
from tapeline.masking import WORDS, Word, mask_source, mask_text

# Each § is a secret, which must become *** while all else stays.
MASKED = [
    'PASSWORD = "§"',
    "hf_token='§'; model = 'gpt2'",
    'self.apiKey = "§"\nname = "kept"',
    'key = "§"',
    'TOKEN_PROD = DB_PASS = "§"',
    'PGPASSWORD = b"§"',
    'AWS_ACCESS_KEY_ID = rb"§"',
    'API_KEYS = ["§", "§"]',
    'token: str = "§"',
    'token: Literal["kept"] | None = "§"',
    'secret: str = field(default="§")',
    'connect(host="db", password="§", user="me")',
    'def load(name="gpt2", token: str = "§", mode="r"): ...',
    'settings = {"user": "me", "password": "§", "port": "1"}',
    'headers = {\n    "X-Api-Key":\n        "§",\n    "Accept": "text"}',
    'os.environ["HF_TOKEN"] = "§"',
    'config["db"]["password"] = "§"',
    'os.getenv("API_KEY", "§")',
    'os.environ.setdefault("WANDB_API_KEY", "§")',
    'token = os.environ.get("HF_TOKEN", "§")',
    'found = os.getenv("HF_TOKEN") or "§"',
    'token = args.token or "§"',
    'token = "§" if testing else "§"',
    'parser.add_argument("--token", "-t", default="§", help="kept")',
    'run(["tool", "--password", "§", "--fast"])',
    'if password == "§": pass',
    'assert "§" != args.token',
    'assert password in ("§", "§")',
    'if (token := "§"): pass',
    'user, password = "§", "§"',
    'password, user = "§", "§"',
    'get(url, auth=("§", "§"))',
    'login("§")',
    'token = os.getenv(NAME, "§")',
    'key = base64.b64decode("§")',
    'secret = ("§"  # kept\n    "§")\nname = "kept"',
    'secret = \\\r\n    "§"\r\nname = "kept"',
    'KEY = """\n§\n\n    §\n"""\nname = "kept"',
    "KEY = '''§'''",
    'token = "§\\\n§"',
    '\ufefftoken = f"§"  # größe',
    '# token = "§"',
    "x = 1  # don't use password = '§' here",
    '# secret = (\n#     "§"\n# )\nname = "kept"',
    '# KEY = """\n# §\n# """\nname = "kept"',
    "# password: §",
    '"""Call login(user, token="§") first."""',
    """body = '{"user": "me", "password": "§"}'""",
    r'body = "{\"user\": \"me\", \"password\": \"§\"}"',
    'dsn = "host=db password=§ port=1"',
    'os.system("tool --api-key § --fast")',
    'header = "Bearer §"',
    'url = "https://example.test/data?page=2&access_token=§&n=1"',
    'url = "postgres://§@db:5432/x"',
    "# git clone https://§@example.test/a.git",
    'token = "§',
]
KEPT = [
    'tokenizer = "gpt2"',
    'json.dumps(x, sort_keys="yes")',
    'keyword = "class"; monkey = "ape"; author = "me"; bypass = "on"',
    'tokens = tokenizer("hello"); keys = ["input_ids", "labels"]',
    'tokenizer.pad_token = "<pad>"; eos_token = "</s>"',
    'token_file = "~/.cache/token"; key_name = "id"; token_type = "word"',
    'target_modules = ["query", "key", "value"]',
    'for key in ("input_ids", "labels"): batch[key] = "x"',
    'rows.sort(key=lambda row: row["loss"]); max(rows, key=itemgetter("loss"))',
    'key = rearrange(key, "b n (h d) -> b h n d")',
    'token = os.environ["HF_TOKEN"]',
    'key = self.key(x)\nprint("kept")',
    'if not token:\n    print("kept")',
    'token = ""',
    'print(f"token={token}")',
    'url = "https://example.test:8080/@scope/name"',
    '"""key: the tensor to attend to"""',
]
PIECES = [
    *("token", "key", "PASSWORD", "APIKey", "api_keys", "pad_token", "key_file", "--token", "x"),
    *("get", "default", "or", "in", "Bearer", "f", "rb", "é", "7", "n", "://", "@", "/", ".", "-"),
    *('"', '"', "'", '"""', "'''", "\\", "#", "\n", "\r\n", "\r", " ", " ", "\t", "\f", "&", "\0"),
    *("=", "=", ":", "==", "!=", ":=", "<=", ",", ";", "(", ")", "[", "]", "{", "}", '"token"'),
]


def natively(text):
    from tapeline.record.source_check import process_start_ns

    _native.watch_sources(process_start_ns(), [sorted(WORDS[kind]) for kind in Word])
    return _native.mask_source(text.encode()).decode()


both = pytest.mark.parametrize("mask", [mask_source, natively])


@both
@pytest.mark.parametrize("text", MASKED + KEPT)
def test_secrets_go_and_nothing_else_does(mask, text):
    expected = text.replace("§", "***")
    assert mask(text.replace("§", "made-up_9")) == expected
    assert mask(expected) == expected


@both
@pytest.mark.parametrize("login", ["me:made-up", "me:made/up", "me:made@up", ":made#up", "{a}:{b}"])
def test_a_url_loses_its_credentials(mask, login):
    assert mask(f"url = 'redis://{login}@db:1/0'") == "url = 'redis://***@db:1/0'"


@both
def test_a_secret_may_hold_quotes_and_hashes(mask):
    assert mask(r"""token = "a\"b'#c\\"; x = 'y'""") == """token = "***"; x = 'y'"""


def test_the_recorder_keeps_other_encodings():
    natively("")
    text = "# coding: latin-1\npassword = '{}'  # größe\n"
    masked = _native.mask_source(text.format("süß").encode("latin-1"))
    assert masked == text.format("***").encode("latin-1")


def test_both_agree_on_any_text_and_keep_its_lines():
    chance = random.Random(1)
    for _ in range(20_000):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 25)))
        masked = mask_source(text)
        assert natively(text) == masked, text
        assert [c for c in masked if c in "\r\n"] == [c for c in text if c in "\r\n"], text


def test_real_code_keeps_its_shape():
    import http.cookiejar
    import imaplib
    import urllib.request

    def shape(text):
        return [(type(node), getattr(node, "lineno", 0)) for node in ast.walk(ast.parse(text))]

    for module in (argparse, http.cookiejar, imaplib, urllib.request):
        text = inspect.getsource(module)
        assert natively(text) == mask_source(text)
        assert shape(mask_source(text)) == shape(text)


@both
@pytest.mark.parametrize("piece", ["(", "'\\", "key:", "key= ", "a://:", "#\n ", "A", "'' ", "\"'"])
def test_hostile_text_is_finished(mask, piece):
    """Work that grew with the square of this length would pass the test's time limit."""
    assert mask("# token " + piece * 100_000 + '\n\ntoken = "made-up"').startswith("# token")


def test_plain_text_needs_no_quotes():
    assert (
        mask_text("fetch --token made-up s3://me:made-up@data") == "fetch --token *** s3://***@data"
    )
