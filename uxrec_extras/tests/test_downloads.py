"""GPT-2's files and the paper's sets, from a mock server on this machine."""

import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from pytest import raises

import data
import gpt2
from test_uxrec import encode_safetensors, parametrize, zip_directory


@pytest.fixture
def server(monkeypatch):
    """A loopback server: its address, and its pages as {path: (body, headers)}."""
    pages = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in pages:
                return self.send_error(404)
            pages.setdefault("asked", []).append(self.headers)
            body, headers = pages[self.path]
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", pages
        httpd.shutdown()


@pytest.fixture
def hub(server, tiny_gpt2, tmp_path, monkeypatch):
    address, pages = server
    for file in Path(tiny_gpt2).iterdir():
        pages[f"/a/b/resolve/main/{file.name}"] = file.read_bytes(), {}
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    return pages


@parametrize("has_content_length", [True, False])
def test_a_truncated_download_is_refused_and_a_whole_one_is_cached(
    hub, tiny_gpt2, tmp_path, has_content_length
):
    body, _ = hub[path := "/a/b/resolve/main/model.safetensors"]
    hub[path] = body[:-4], {"Content-Length": len(body)} if has_content_length else {}
    with raises(OSError, match="could not download .*model.safetensors"):
        gpt2.GPT2.from_pretrained("a/b")
    assert not list(tmp_path.rglob("model.*"))
    hub[path] = body, {}
    gpt2.GPT2.from_pretrained("a/b")
    hub.clear()
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(
        gpt2.GPT2.from_pretrained("a/b")(ids), gpt2.GPT2.from_pretrained(tiny_gpt2)(ids)
    )


def test_offline_only_the_hubs_own_cache_is_used(hub, tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with raises(OSError, match="HF_HUB_OFFLINE"):
        gpt2.load_tokenizer("a/b")
    directory = tmp_path / "hub" / "models--a--b"
    shutil.copytree(tiny_gpt2, directory / "snapshots" / "c0ffee")
    (directory / "refs").mkdir()
    (directory / "refs" / "main").write_text("c0ffee")
    assert len(gpt2.load_tokenizer("a/b").encode_ordinary("the pool")) == 2


def test_a_download_goes_to_the_hubs_cache_and_survives_its_pruning(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("BASE", str(tmp_path))
    monkeypatch.setenv("HF_HOME", "$BASE/home")
    assert gpt2.fetch_file("a/b", "config.json").is_relative_to(tmp_path / "home/hub")
    monkeypatch.undo()  # the hub's library reads its settings once, when it is imported
    (repo,) = pytest.importorskip("huggingface_hub").scan_cache_dir(tmp_path / "home/hub").repos
    assert [revision.refs for revision in repo.revisions] == [{"uxrec"}]


@parametrize(
    "file, change, expected_message",
    [
        ("config.json", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("config.json", {"activation_function": "relu"}, "activation_function"),
        ("config.json", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("config.json", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("tokenizer_config.json", {"add_prefix_space": True}, "add_prefix_space"),
        ("tokenizer.json", {"pre_tokenizer": {"add_prefix_space": True}}, "add_prefix_space"),
        ("tokenizer.json", {"added_tokens": [{"content": "<pad>"}]}, "added_tokens.*<pad>"),
        ("added_tokens.json", {"<pad>": 999}, "added_tokens.*<pad>"),
        ("vocab.json", {"extra": 999}, "vocab_size"),
    ],
)
def test_a_gpt2_variant_that_is_not_implemented_is_refused(
    tiny_gpt2, tmp_path, file, change, expected_message
):
    path = shutil.copytree(tiny_gpt2, tmp_path / "model") / file
    path.write_text(json.dumps((gpt2.read_json(path) if path.exists() else {}) | change))
    with raises(OSError, match=expected_message):
        gpt2.load_tokenizer(path.parent)


def test_other_names_for_sizes_are_read_and_an_untied_head_or_shards_are_not(tiny_gpt2, tmp_path):
    directory = shutil.copytree(tiny_gpt2, tmp_path / "model")
    config = gpt2.read_json(directory / "config.json") | {"num_attention_heads": 4}
    (directory / "config.json").write_text(json.dumps(config))
    assert gpt2.load_config(directory).n_head == 4
    state = gpt2.read_safetensors(file := directory / "model.safetensors")
    file.write_bytes(encode_safetensors(state | {"lm_head.weight": -state["wte.weight"]}))
    with raises(OSError, match="lm_head"):
        gpt2.GPT2.from_pretrained(directory)
    file.rename(directory / "model-00001-of-00002.safetensors")
    with raises(OSError, match="no model.safetensors.*shards"):
        gpt2.GPT2.from_pretrained(directory)


def test_a_text_truncated_inside_a_character_loses_only_that_character(tiny_gpt2):
    tokenizer = gpt2.load_tokenizer(tiny_gpt2)
    assert gpt2.decode(tokenizer, tokenizer.encode_ordinary("é😀😀")[:-1]) == "é😀"


def test_a_local_directory_without_a_config_is_not_asked_of_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a/b").mkdir(parents=True)
    with raises(OSError, match="a/b is on the disk.*config.json"):
        gpt2.GPT2.from_pretrained("a/b")
    assert "asked" not in hub


def test_a_directory_that_transformers_saved_loads(tiny_gpt2, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(**gpt2.read_json(Path(tiny_gpt2, "config.json")))
    reference = transformers.GPT2LMHeadModel(config).eval()
    reference.save_pretrained(tmp_path)
    vocab = gpt2.read_json(Path(tiny_gpt2, "vocab.json"))
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(tmp_path)
    assert not (tmp_path / "vocab.json").exists()
    ids = torch.tensor([gpt2.load_tokenizer(tmp_path).encode_ordinary("the pool")])
    assert ids.tolist() == [[vocab["the"], vocab["Ġpool"]]]
    assert torch.allclose(
        gpt2.GPT2.from_pretrained(tmp_path)(ids), reference(ids).logits, atol=1e-5
    )


@pytest.fixture
def drive(server, layout_directory, monkeypatch):
    """A mock for Drive, with the demo as "tripadvisor", in a subfolder and behind a form."""
    (address, pages), page = server, {"Content-Type": "text/html; charset=utf-8"}
    monkeypatch.setattr(data, "DRIVE", address)
    monkeypatch.setitem(data.TABLE_II, "tripadvisor", ("TripAdvisor", 1600, 80, 36))
    link = '<a href="https://drive.google.com/{}" target="_blank"><div>{}</div></a>'.format
    top = link("file/d/no/view", "Yelp.zip") + link("drive/folders/sub", "hotels")
    form = f"""<form id="download-form" action="{address}/download" method="get">
        <input type="hidden" name="id" value="f-1"><input type="hidden" name="confirm" value="t">"""
    pages[f"/embeddedfolderview?id={data.DRIVE_FOLDER}"] = top.encode(), page
    pages["/embeddedfolderview?id=sub"] = link("file/d/f-1/view", "TripAdvisor.zip").encode(), page
    pages["/uc?id=f-1"] = form.encode(), page | {"Set-Cookie": "warned=1"}
    pages["/download?id=f-1&confirm=t"] = zip_directory(layout_directory), {}
    return pages


def test_a_published_set_is_downloaded_once_and_checked_against_table_ii(drive, tmp_path):
    assert data.load("tripadvisor", tmp_path / "data").records == data.demo()
    drive.clear()
    assert data.load("TripAdvisor", tmp_path / "data").compute_statistics()["users"] == 80
    (tmp_path / "data" / "TripAdvisor.zip").rename(tmp_path / "data" / "Yelp.zip")
    with raises(OSError, match="Table II"):
        data.load("yelp", tmp_path / "data")


@parametrize("fault", ["quota", "cut", "gone"])
def test_a_failed_download_says_what_to_fetch_and_where_to_put_it(drive, tmp_path, fault):
    body, _ = drive.pop(path := "/download?id=f-1&confirm=t")
    if fault == "quota":
        drive["/uc?id=f-1"] = b"<p>Too many users", {"Content-Type": "text/html"}
    if fault == "cut":
        drive[path] = body[:-100], {}
    with raises(OSError, match=f"{data.DRIVE_FOLDER}.*TripAdvisor.zip.*--data demo"):
        data.load("tripadvisor", tmp_path / "data")
    assert not list(tmp_path.glob("data/*"))


def test_drive_gets_a_browsers_user_agent_and_its_cookie_back(drive, tmp_path):
    data.load("tripadvisor", tmp_path / "data")
    assert all(headers["User-Agent"].startswith("Mozilla/") for headers in drive["asked"])
    assert drive["asked"][-1]["Cookie"] == "warned=1"


def test_a_set_is_found_under_parent_directories_and_beside_others(
    drive, layout_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(data.TABLE_II, "amazon", ("MoviesAndTV", 1600, 80, 36))
    amazon = tmp_path / "data" / "CIKM20-NETE-Datasets" / "Amazon"
    shutil.copytree(layout_directory, amazon / "MoviesAndTV")
    (amazon / "Clothing").mkdir()
    (amazon / "Clothing" / "reviews.pickle").write_text("another set")
    assert data.load("amazon", tmp_path / "data").split(1)["test"].tolist() == [4, 5]
    assert "asked" not in drive


def test_a_smaller_set_of_a_similar_name_does_not_hide_the_published_one(drive, tmp_path):
    small = data.Dataset("small", data.demo()[:400])
    data.write_dataset(small, tmp_path / "data" / "tripadvisor_small")
    assert data.load("tripadvisor", tmp_path / "data").records == data.demo()  # downloaded
    drive.clear()
    assert data.load("tripadvisor", tmp_path / "data").records == data.demo()


def test_a_quota_page_after_the_form_is_quoted(drive, tmp_path):
    page = b'<p class="uc-error-subcaption">Too many users have viewed this file.</p>'
    drive["/download?id=f-1&confirm=t"] = page, {"Content-Type": "text/html"}
    with raises(OSError, match="page instead of the file: Too many users"):
        data.load("tripadvisor", tmp_path / "data")


@parametrize("text", ['{"add_prefix_space": tr', "[]"])
def test_a_corrupt_tokenizer_config_is_refused(tiny_gpt2, tmp_path, text):
    (shutil.copytree(tiny_gpt2, tmp_path / "model") / "tokenizer_config.json").write_text(text)
    with raises(OSError, match="tokenizer_config.json"):
        gpt2.load_tokenizer(tmp_path / "model")
