"""What a repository ignores, and its keys and credentials, are counted and not trained on."""

import json
import shutil
import subprocess

import pytest

from milepost.core.errors import BadInputError
from milepost.data.corpus.rules import Rules
from support.datasets import read_source
from support.formats import PICTURE, jsonl, write

IGNORED, SECRET = "files that .gitignore names", "private keys and credentials"
IGNORE_FILES = {
    ".gitignore": "# Ours\r\n/build\r\n*.log\r\n!keep.log\r\nnode_modules/\r\n!node_modules/a/mine.js\r\nodd\\\r\n",
    "src/.gitignore": "gen_*\n!debug.log\n",
}
NAMES = ["a.py", "b.py", "c.py", "gen_a.py", "keep.log", "run.log", "build/a.py", "node_modules/a/mine.js"]
NAMES += [
    "src/build/a.py",
    "src/gen_a.py",
    "src/debug.log",
    "src/deep/gen_b.py",
    "src/deep/run.log",
    "src/node_modules",
]


def test_a_repository_is_read_as_git_lists_it(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git on PATH")
    write(repository := tmp_path / "tool", IGNORE_FILES | {name: name for name in NAMES})
    archive = shutil.make_archive(tmp_path / "tool", "zip", tmp_path, "tool")
    subprocess.run(["git", "init", "-q"], cwd=repository, check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    listed = subprocess.run(command, cwd=repository, check=True, capture_output=True, text=True).stdout.split()
    expected = sorted(set(listed) - set(IGNORE_FILES))
    for source in (repository, archive):
        documents, skipped = read_source(source)
        assert (documents, skipped[IGNORED]) == (expected, len(NAMES) - len(expected))
    assert read_source(repository / "**/*.py")[0] == [name for name in expected if name.endswith(".py")]
    assert read_source(repository / "run.log")[0] == ["run.log"]
    assert read_source(repository, rules=Rules.V2)[0] == sorted(NAMES)


def test_what_is_ignored_does_not_decide_what_kind_of_folder_it_is(tmp_path):
    code = {f"{number}.py": f"x = {number}" for number in range(3)}
    write(
        tmp_path,
        code
        | {".gitignore": "out/", "out/dump.jsonl": jsonl([{"text": "Made. " * 99}]), "out/a.7z": b"7z\xbc\xaf\x27\x1c"},
    )
    assert read_source(tmp_path) == (list(code.values()), {"hidden files": 1, IGNORED: 2})


@pytest.mark.parametrize("pattern", ["*", "*.jsonl"])
def test_data_that_is_only_kept_out_of_git_is_read(tmp_path, pattern):
    write(tmp_path, {".gitignore": pattern, "fetch.py": "get()", "news.jsonl": jsonl([{"text": "The news."}])})
    assert read_source(tmp_path)[0] == ["The news."]


def test_a_clone_without_code_is_a_repository_too(tmp_path):
    write(tmp_path, {".git/HEAD": "ref", ".gitignore": "_build", "guide.md": "A guide.", "_build/guide.html": "<p>"})
    assert read_source(tmp_path)[0] == ["A guide."]


def pem(kind, headers=""):
    return f"-----BEGIN {kind}-----\n{headers}{PICTURE[:64]}\n{PICTURE[64:128]}\n-----END {kind}-----\n"


SECRETS = {
    "deploy/id_ed25519": pem("OPENSSH PRIVATE KEY"),
    "deploy/server.pem": pem("CERTIFICATE") + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\n\n"),
    "backup.asc": pem("PGP PRIVATE KEY BLOCK", "\n"),
    "mill-4f2a.json": json.dumps({"type": "service_account", "private_key": pem("PRIVATE KEY")}, indent=2),
    "aws/config": f"[default]\naws_secret_access_key = {PICTURE[:40]}\n",
    "aws/credentials": "[default]",
    "config/secrets.yml": "password: dummy",
    "prod.env": "PASSWORD=dummy",
    "infra/terraform.tfstate": "{}",
}


@pytest.mark.parametrize("suffix", [".py", ".txt"])
def test_keys_and_credentials_are_counted_and_passed_over(tmp_path, suffix):
    texts = {f"credentials{suffix}": 'if line == "-----BEGIN RSA PRIVATE KEY-----": load(line)\n' * 99}
    texts |= {f"secrets{suffix}": "aws_secret_access_key = os.environ[name]", "z.crt": pem("CERTIFICATE")}
    write(tmp_path, SECRETS | texts)
    assert read_source(tmp_path) == (list(texts.values()), {SECRET: len(SECRETS)})
    assert read_source(tmp_path / "prod.env")[0] == [SECRETS["prod.env"]]


def test_a_shard_is_not_given_up_for_a_key_that_it_quotes(tmp_path):
    texts = [f"Your key looks like this: {pem('PRIVATE KEY')}", "Another page. " * 20]
    write(tmp_path, {"web.jsonl": jsonl({"text": text} for text in texts)})
    assert read_source(tmp_path) == (texts, {})


def test_a_shard_is_not_given_up_for_its_name(tmp_path):
    texts = [f"Case {number} was about a recipe." for number in range(300)]
    write(tmp_path, {"trade-secrets.json": json.dumps([{"text": text} for text in texts])})
    assert read_source(tmp_path) == (texts, {})


def test_a_clone_that_ignores_all_its_data_says_how_to_read_it(tmp_path):
    write(tmp_path, {".git/HEAD": "ref", ".gitignore": "data/", "data/a.txt": "A text."})
    with pytest.raises(BadInputError, match="the folder that holds them"):
        read_source(tmp_path)
    assert read_source(tmp_path / "data")[0] == ["A text."]
