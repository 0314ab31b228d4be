"""Prompt embeddings from a request give the values that were sent, or a refusal."""

import base64
import io
import json
import zipfile
from collections import Counter
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from fuzzing import cases, damage_bytes, damage_value, showing

from tokenmill import InvalidRequestError
from tokenmill.admission.embeds import check_shape, to_bytes
from tokenmill.server.tensors import read_embeds, split_embeds

INFO = SimpleNamespace(hidden_size=4, dtype="float32")
ROWS = torch.arange(12.0).view(3, 4)
DTYPES = ["F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4", "F6_E2M3", "C64", "I32", "U8", "BOOL"]


def received(value):
    """Return the values that the engine would get, or None for a refusal."""
    value = base64.b64encode(value).decode() if isinstance(value, bytes) else value
    try:
        with showing(value):
            data = b"".join(to_bytes(check_shape(read_embeds(each), INFO), INFO) for each in split_embeds(value))
    except InvalidRequestError as error:
        assert error.param == "prompt_embeds" and len(str(error)) < 500
        return None
    return memoryview(data).cast("f").tolist()


def saved(tensor):
    torch.save(tensor, out := io.BytesIO())
    return out.getvalue()


def with_header(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_any_view_of_any_float_type_arrives_as_it_was():
    for rng in cases(60):
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        whole = torch.tensor([rng.gauss() for _ in range(144)], dtype=dtype).view(12, 12)
        view = rng.choice([whole, whole.T])[rng.randrange(9) :: rng.randint(1, 3), rng.randrange(3) :: 3]
        view = rng.choice([view, view[None], torch.nn.Parameter(view)])
        packed = safetensors.torch.save({"x": view.detach().contiguous()})
        for form in (saved(view), packed, base64.encodebytes(packed).decode(), view.tolist()):
            assert received(form) == view.float().flatten().tolist()


def test_a_damaged_archive_never_gives_other_values():
    outcomes = [received(damage_bytes(rng, saved(ROWS))) for rng in cases(400)]
    assert {outcome and tuple(outcome) for outcome in outcomes} == {None, tuple(range(12))}


@pytest.mark.filterwarnings("ignore")  # torch warns of some damage before it fails
def test_damaged_records_in_a_sound_archive():
    with zipfile.ZipFile(io.BytesIO(saved(ROWS))) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    numbers, refused = [b"K\0", b"K\x01", b"K\x04", b"J\xff\xff\xff\x7f", b"J\xff\xff\xff\xff", b"N"], Counter()
    for rng in cases(600):
        victim, out = rng.choice([*records, *["archive/data.pkl"] * 10]), io.BytesIO()
        content = records[victim]
        if rng.random() < 0.5 and (places := [at for at, byte in enumerate(content) if byte == ord("K")]):
            at = rng.choice(places)  # a size, a stride or an offset
            content = content[:at] + rng.choice(numbers) + content[at + 2 :]
        else:
            content = damage_bytes(rng, content)
        with zipfile.ZipFile(out, "w") as archive:
            for name, data in (records | {victim: content}).items():
                archive.writestr(name, data)
        values = received(out.getvalue())
        refused[values is None] += 1
        if values and (victim != "archive/data/0" or len(content) != 48):
            assert set(values) <= set(range(12)), (victim, content)  # nothing from beyond its storage
    assert refused[True] and refused[False]


def test_damaged_safetensors_and_lists():
    data, refused = ROWS.numpy().tobytes(), Counter()
    for rng in cases(600):
        header = {"x": {"dtype": rng.choice(DTYPES), "shape": [rng.choice([3, 6, 12]), rng.choice([4, 8])]}}
        header["x"]["data_offsets"] = [0, len(data)]
        forms = [with_header(header, data), with_header(damage_value(rng, header), data)]
        forms += [damage_bytes(rng, forms[0]), damage_value(rng, rng.choice([ROWS, ROWS[None]]).tolist())]
        refused.update(received(form) is None for form in forms)
    assert refused[True] and refused[False]
