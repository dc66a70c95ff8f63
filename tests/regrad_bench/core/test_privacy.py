import os

import pytest

from regrad_bench.core.privacy import cleaned, masked
from regrad_bench.plugins.labels import Labels

CLEANED = {
    "see /home/me/.cache/regrad/build.log.": "see build.log.",
    "No such file: '/home/my name/x.so'": "No such file: 'x.so'",
    "No such file: '/data/my photos/x.png'": "No such file: 'x.png'",
    "g++ -I/usr/include/torch -L/home/ann -o /tmp/a/b.so": "g++ -Itorch -L~ -o b.so",
    "in /home/ann and /Users/Ann Lee/w.pt": "in ~ and w.pt",
    "'/Users/Ann Lee' is a folder": "'~' is a folder",
    "file:///home/ann/w.pt, ~ann/w.pt, ../../home/ann/w.pt": "w.pt, w.pt, w.pt",
    "/mnt/nfs/home/ann is full": "~ is full",
    "/scratch/carol is full, and so is /lustre/carol/": "~ is full, and so is ",
    "PATH is /opt/ann/bin:/srv/ann/bin": "PATH is bin:bin",
    r"C:\Users\Ann Lee\nets\w.pt": "w.pt",
    "https://ann:pa/ss@example.invalid/w.pt?sig=1&x=2.": "https://***@example.invalid/w.pt?***.",
    "s3://AKID:k@y@bucket/w.pt#access_token=abc": "s3://***@bucket/w.pt#***",
    "retries exceeded with url: /w.pt?Expires=1&Sig=ab": "retries exceeded with url: /w.pt?"
    "Expires=***&Sig=***",
    "build(token='abc def', password=1, width=3)": "build(token='***', password=***, width=3)",
    "{'X-Api-Key': 'abc', 'accessToken': 'abcdef'}": "{'X-Api-Key': '***', 'accessToken': '***'}",
    "sftp://example.invalid/home/ann/w.pt": "sftp://example.invalid/~/w.pt",
    "sent Bearer abc.def-1": "sent Bearer ***",
    f"hf_{'a' * 34} has expired": "*** has expired",
    os.fsdecode(b"caf\xe9"): r"caf\xe9",
}
HARMLESS = [
    "dL/dx and dL/dW, 1/2 or 3 / 4, in ~5 s",
    "from https://example.org/data/x.gz",
    "Missing key: conv1.weight",
    "net.py:build:token=cls,num_tokens=100000,key=3,class_token=true,bypass=always",
    "timm/resnet18.a1_in1k",
]


@pytest.fixture(autouse=True)
def user(monkeypatch):
    monkeypatch.setenv("USER", "carol")


@pytest.mark.parametrize(("text", "expected"), [*CLEANED.items(), *((t, t) for t in HARMLESS)])
def test_text_loses_what_is_private_and_nothing_else(text, expected):
    assert cleaned(text) == expected
    assert cleaned(expected) == expected


def test_a_known_secret_goes_wherever_it_stands():
    assert masked("xS3CRETx, pin ab, table", ["S3CRET", "ab"]) == "x***x, pin ***, table"


@pytest.mark.parametrize(
    "labels",
    [
        {"n.py:b:token=first1": "n.py:b:token=***", "n.py:b:token=second": "n.py:b:token=***2"},
        {"n.py:b:password=/a/b,width=3": "n.py:b:password=***,width=3"},
        {
            "n.py:b:w=https://example.invalid/w?v=1": "n.py:b:w=https://example.invalid/w?***",
            "n.py:b:w=https://example.invalid/w?v=2": "n.py:b:w=https://example.invalid/w?***2",
        },
        {"/home/ann/n.py:b": "home1/n.py:b", "/home/bob/n.py:b": "home2/n.py:b"},
        {"n.py:b:w=file:///home/ann/w.pt": "n.py:b:w=w.pt", "n.py:b:w=w.pt2": "n.py:b:w=w.pt2"},
        {"n.py:b:w=file:///a/w.pt": "n.py:b:w=w.pt#***2", "n.py:b:w=w.pt": "n.py:b:w=w.pt"},
        {"/x/n.py:b:root=/home/ann": "n.py:b:root=home1"},
    ],
)
def test_labels_hide_what_is_private_and_still_differ(labels):
    assert {text: Labels(labels).of(text) for text in labels} == labels
