"""Every credential here is made up."""

import json
import shutil
import time

import pandas as pd
import pytest
import torch
from built_traces import Recorder
from conftest import TESTS
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_callbacks
from gpu_callbacks import GPUDiag
from gpu_callbacks.model.containment import one_line
from gpu_callbacks.model.secrets import masked, masked_code
from gpu_callbacks.storage import details

HF_TOKEN = "hf_" + "QwErTyUiOp" * 3
HEX_KEY = "0a1b2c3d4e" * 4


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (f'path = hf_hub_download(repo, name, token="{HF_TOKEN}")', 'path = hf_hub_download(repo, name, token="***")'),
        (f"fs = HfFileSystem(None, '{HF_TOKEN}')", "fs = HfFileSystem(None, 'hf_***')"),
        ('connect(host="db", password="a b\\"c")', 'connect(host="db", password="***")'),
        ('connect("host=db password=hunter2 user=ann")', 'connect("host=db password=*** user=ann")'),
        ('Blob("AccountName=a;AccountKey=ab/cd+e==;Suffix=x")', 'Blob("AccountName=a;AccountKey=***;Suffix=x")'),
        ('get(url, headers={"X-Api-Key": "abc"}, timeout=3)', 'get(url, headers={"X-Api-Key": "***"}, timeout=3)'),
        ('get(url, headers={"Authorization": "Bearer a"})', 'get(url, headers={"Authorization": "***"})'),
        ('get(url, headers={name: "Bearer abcd.efgh"})', 'get(url, headers={name: "Bearer ***"})'),
        ('get(url, auth=("ann", "pw)1")).json()["x"]', 'get(url, auth=("***", "***")).json()["x"]'),
        ("ftp.login('ann', 'hunter2')", "ftp.login('***', '***')"),
        ('os.environ["WANDB_API_KEY"] = "abc"', 'os.environ["WANDB_API_KEY"] = "***"'),
        ('read(os.getenv("HF_TOKEN", "abc"))', 'read(os.getenv("HF_TOKEN", "***"))'),
        (f'Comet("{HEX_KEY}")', 'Comet("***")'),
        ('client("s3", aws_secret_access_key="ab/cd")', 'client("s3", aws_secret_access_key="***")'),
        ('open(f"https://ann:p@ss@host/{i}.jpg?v={v}&s=1f")', 'open(f"https://***@host/{i}.jpg?v={v}&s=***")'),
        ('open("s3://key:ab/cd@bucket/a")', 'open("s3://***@bucket/a")'),
        ('os.system("curl -u ann:hunter2 --api-key abc x")', 'os.system("curl -u ann:*** --api-key *** x")'),
        ("read(name)  # password: hunter2", "read(name)  # password: ***"),
        ('read(token="cut sho', 'read(token="***"'),
    ],
)
def test_a_line_loses_its_credentials_and_stays_recognisable(line, shown):
    assert masked_code(line) == shown == masked_code(shown)


@pytest.mark.parametrize(
    "line",
    [
        'hf_hub_download(repo, token=token, revision="main")',
        'read(token=os.environ["HF_TOKEN"], password=getpass())',
        'get(f"https://{user}:{password}@host/{i}?page={n}", headers={"Authorization": f"Bearer {token}"})',
        'tokenizer(text, padding="max_length", pad_token="[PAD]", eos_token="</s>", max_tokens=5)',
        'rows = table[["token", "label"]] if token == "the" else batch["token"]',
        's3.get_object(Bucket="photos", Key="train/2024/0001.jpg")',
        'load("hf://datasets/ann/cats@main/a.parquet", "http://localhost:8080/a@2x.png")',
        'build("Wav2Vec2ForSequenceClassification", bypass="none", author="ann")',
        "y = (a&mask==b) @ weights  # one forward pass",
    ],
)
def test_a_line_without_credentials_is_left_alone(line):
    assert masked_code(line) == line


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("403 for https://ann:pw@host/a.jpg?signature=1f&e=2", "403 for https://***@host/a.jpg?signature=***&e=***"),
        ("with url: /a.jpg?X-Amz-Credential=A%2Fb (Caused by", "with url: /a.jpg?X-Amz-Credential=*** (Caused by"),
        ("Bad header b'Authorization: Basic YW5uOnB3'", "Bad header b'Authorization: Basic ***'"),
        ("Failed: {'user': 'ann', 'password': 'hunter2'}", "Failed: {'user': 'ann', 'password': '***'}"),
        (f"Invalid user token {HF_TOKEN}.", "Invalid user token hf_***."),
        ("Incorrect key sk-proj-abcdefghijklmnop given", "Incorrect key sk-*** given"),
        ("bad -----BEGIN PRIVATE KEY-----\nab/cd\nef", "bad -----BEGIN PRIVATE KEY-----***"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", None),
    ],
)
def test_a_message_loses_its_credentials(message, shown):
    assert masked(message) == (shown or message)


@settings(derandomize=True, database=None)
@given(st.integers(250, 300))
def test_a_message_is_masked_before_it_is_shortened(length):
    assert "hunt" not in one_line(OSError(f"{'.' * length} https://ann:hunter2@host"))


def everything_in(folder):
    """With what a flat CSV holds in its compressed column."""
    texts = [path.read_text("utf-8") for path in folder.rglob("*") if path.is_file()]
    return "".join(texts) + repr(details.unpack(pd.read_csv(folder / "run.csv").details.dropna().tolist()).fit)


def test_a_fit_stores_and_shows_none(tmp_path, capsys):
    def download(seconds, token):
        time.sleep(seconds)

    def batches():
        for _ in range(12):
            download(0.1, token="hunter2")
            yield torch.ones(2, 1)
        raise OSError("403 for https://ann:hunter2@example.com/a.jpg?signature=hunter2")

    net = torch.nn.Linear(1, 1)
    with pytest.raises(OSError) as raised, GPUDiag(out=tmp_path / "run", on_cpu="ignore") as diag:
        for x in diag.track(batches(), model=net):
            net(x).sum().backward()
    assert "ann:hunter2" in str(raised.value)
    diag.to_csv(tmp_path / "run.csv")
    page = diag.to_html(tmp_path / "run.html").read_text("utf-8")
    stored = (tmp_path / "run/run.json").read_text("utf-8")
    assert r"download(0.1, token=\"***\")" in stored and "https://***@example.com/a.jpg?signature=***" in page
    assert "hunter2" not in everything_in(tmp_path) + json.dumps(diag.report.to_dict()) + str(capsys.readouterr())


def test_a_run_that_an_earlier_release_stored_shows_none_and_is_not_rewritten(tmp_path):
    old = shutil.copytree(TESTS / "fixtures/format-1-67c0152", tmp_path / "old")
    stored = (old / "run.json").read_text().replace("time.sleep(ms / 1000)", "read(url, token='hunter2')")
    (old / "run.json").write_text(stored)
    run = gpu_callbacks.load(old)
    run.to_csv(tmp_path / "new/run.csv")
    run.to_html(tmp_path / "new/run.html")
    assert "read(url, token='***')" in str(run.report) and "hunter2" not in everything_in(tmp_path / "new")
    assert (old / "run.json").read_text() == stored


def test_a_label_in_a_trace_shows_none(tmp_path):
    def step(trace, _):
        trace.train()
        trace.item()
        with trace.within("read https://host/a?sig=hunter2"):
            trace.pause(10_000)

    assert "https://host/a?sig=***" in str(gpu_callbacks.load(Recorder().steps(step).write(tmp_path / "t.json")).report)
