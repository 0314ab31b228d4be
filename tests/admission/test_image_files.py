"""Pictures as people have them, and where they may come from. Every address here is a loopback server of the test's."""

import asyncio
import base64
import http.server
import socket
import struct
import threading
import time
import zlib

import numpy as np
import PIL.Image
import pytest
import torch
from support import greedy, start
from vision_models import data_url, image_part, noise, save_seeing, saved

from tokenmill import InvalidRequestError
from tokenmill.images.urls import is_public

PICTURE = noise(40, 24)
PNG = saved(PICTURE)
GREY = PICTURE.convert("L")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("seeing"), "qwen2.5-vl")


@pytest.fixture(scope="module")
def llm(seeing):
    return start(seeing.folder, skip_tokenizer_init=False, max_image_bytes=200_000, max_image_pixels=1_000_000)


def seen(llm, source):
    """Return numbers that depend on every pixel."""
    prompt = {"prompt": "<|image_pad|>.", "multi_modal_data": {"image": source}}
    return llm.embed(prompt, use_tqdm=False)[0].outputs.data


def assert_seen_as(llm, source, expected):
    torch.testing.assert_close(seen(llm, source), seen(llm, expected), atol=1e-5, rtol=0)


def half_clear():
    alpha = np.zeros((24, 40), np.uint8)
    alpha[:, :20] = 255
    picture = PICTURE.copy()
    picture.putalpha(PIL.Image.fromarray(alpha))
    return picture


def left_half_on(colour):
    return PIL.Image.fromarray(np.concatenate([np.asarray(PICTURE)[:, :20], np.full((24, 20, 3), colour, np.uint8)], 1))


def test_every_form_of_one_picture(llm):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    sideways = PICTURE.transpose(PIL.Image.Transpose.ROTATE_90)
    text = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    pixels = np.array(PICTURE)
    for source in [
        PNG, data_url(PNG), f"DATA:image/jpeg;BASE64,{text[:76]}\r\n{text[76:]}\n", saved(PICTURE, "BMP"),
        saved(sideways, exif=exif), saved(sideways, "WEBP", lossless=True, exif=exif),
        PICTURE.convert("RGBA"), PICTURE.convert("CMYK"), pixels, torch.from_numpy(pixels).permute(2, 0, 1),
    ]:  # fmt: skip
        assert_seen_as(llm, source, PICTURE)
    assert (seen(llm, sideways) - seen(llm, PICTURE)).abs().max() > 0.01


def test_other_modes(llm, seeing):
    deep = PIL.Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    palette = PICTURE.quantize(200)
    with_clear_index = np.array(palette)
    with_clear_index[:, 20:] = 255
    clear_palette = PIL.Image.fromarray(with_clear_index, "P")
    clear_palette.putpalette(palette.getpalette() + [0] * 3 * 56)
    whitened = np.array(palette.convert("RGB"))
    whitened[:, 20:] = 255
    flat = PIL.Image.new("RGB", (40, 24), (200, 30, 30))
    for source, expected in [
        (saved(GREY), GREY.convert("RGB")),
        (saved(deep), GREY.convert("RGB")),
        (saved(GREY.convert("LA")), GREY.convert("RGB")),
        (saved(half_clear()), left_half_on(255)),
        (saved(palette, "GIF", save_all=True, append_images=[GREY]), palette.convert("RGB")),
        (saved(clear_palette, transparency=255), whitened),
        (saved(flat.convert("CMYK"), "JPEG", quality=100), flat),
    ]:
        assert_seen_as(llm, source, expected)
    on_black = {"image": {"rgba_background_color": [0, 0, 0]}}
    assert_seen_as(
        start(seeing.folder, skip_tokenizer_init=False, media_io_kwargs=on_black), half_clear(), left_half_on(0)
    )


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (png_that_claims(2000, 2000), "2000 x 2000 pixels, and the limit is 1,000,000"),
        (png_that_claims(60_000, 60_000), "more than 1,000,000 pixels"),
        (png_that_claims(1, 5000), "at most 200 to 1"),
        (PNG + bytes(200_000), "over 200,000 bytes"),
        ("data:image/png;base64," + "A" * 300_000, "over 200,000 bytes"),
        (PNG[:500], "cut short or damaged"),
        (saved(PICTURE, "TIFF"), "not a JPEG, PNG"),
        (b"<svg/>", "not a JPEG, PNG"),
        (b"", "not a JPEG, PNG"),
        ("data:image/png,abc", "must look like"),
        ("data:image/png;base64,é", "not valid base64"),
        ("ftp://localhost/a.png", "must start with"),
        ("file:///a.png", "Start with allowed_local_media_path"),
        ("http://", "could not be fetched"),
        (np.zeros((8, 8, 3), np.float32), "Give uint8 pixels"),
    ],
    ids=range(15),
)
def test_bad_files_are_refused_by_name(llm, source, message):
    with pytest.raises(InvalidRequestError, match=f"Image 1 cannot be used: .*{message}"):
        seen(llm, source)


def test_local_files_stay_within_their_folder(seeing, tmp_path):
    allowed, beside = tmp_path / "allowed", tmp_path / "allowed-not"
    for folder in (allowed, beside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(PNG)
    (allowed / "out.png").symlink_to(beside / "a b.png")
    (tmp_path / "link").symlink_to(allowed)
    llm = start(seeing.folder, skip_tokenizer_init=False, allowed_local_media_path=str(tmp_path / "link"))
    for folder in (allowed, tmp_path / "link"):
        assert_seen_as(llm, (folder / "a b.png").as_uri(), PICTURE)
    for path in (beside / "a b.png", allowed / "out.png", allowed / "../allowed-not/a b.png", allowed, allowed / "no"):
        with pytest.raises(InvalidRequestError, match="no such readable file"):
            seen(llm, f"file://{path}")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("Location", f"http://{rest}" if kind == "to" else self.path)
        self.end_headers()
        try:
            while kind in ("endless", "slow"):
                self.wfile.write(bytes(65536 if kind == "endless" else 1))
                time.sleep(0.05 * (kind == "slow"))
            self.wfile.write(PNG)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """A server on the loopback address, to which every name resolves."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.paths = []
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    answer = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", server.server_address)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer)
    yield server
    server.shutdown()


def test_a_private_address_is_never_connected_to(llm, site):
    for host in ("pictures.test", "localhost", "127.0.0.1", "[::ffff:127.0.0.1]"):
        with pytest.raises(InvalidRequestError, match="no public address"):
            seen(llm, f"http://{host}:{site.server_port}/image/")
    with pytest.raises(InvalidRequestError):
        seen(llm, f"http://2130706433:{site.server_port}/image/")
    assert site.paths == []


def test_each_redirect_is_checked(llm, site, monkeypatch):
    """The first connection's address passes for a public one."""
    verdicts = iter([True, False])
    monkeypatch.setattr("tokenmill.images.urls.is_public", lambda address: next(verdicts))
    with pytest.raises(InvalidRequestError, match="no public address"):
        seen(llm, f"http://pictures.test:{site.server_port}/to/inside.test:{site.server_port}/image/")
    assert len(site.paths) == 1


def test_listed_hosts_are_the_only_ones_and_may_be_private(seeing, site, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "1")
    llm = start(
        seeing.folder, skip_tokenizer_init=False, allowed_media_domains=["Pictures.test"], max_image_bytes=10**6
    )
    listed, other = (f"{host}:{site.server_port}" for host in ("pictures.test", "pictures.test.other.test"))
    assert_seen_as(llm, f"http://{listed}/to/{listed}/image/", PICTURE)

    async def in_a_notebook():
        return llm.chat([{"role": "user", "content": [image_part(f"http://{listed}/image/")]}], greedy(1))

    assert asyncio.run(in_a_notebook())[0].error is None
    for url, message in [
        (f"{other}/image/", "not among allowed_media_domains"),
        (f"pictures.test@{other}/image/", "not among allowed_media_domains"),
        (f"{listed}/to/{other}/image/", "not among allowed_media_domains"),
        (f"{listed}/loop/", "redirects more than 5 times"),
        (f"{listed}/missing/", "status 404"),
        (f"{listed}/endless/", "over 1,000,000 bytes"),
        (f"{listed}/slow/", "not fetched within 1 s"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            seen(llm, f"http://{url}")


def test_which_addresses_are_public():
    """These are only parsed."""
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1"]))
    private = ["127.0.0.2", "10.1.2.3", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "0x7f.1"]
    private += ["::1", "fd00::1", "fe80::1", "ff0e::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::a00:1"]
    assert list(filter(is_public, private)) == []
