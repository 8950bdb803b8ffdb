"""Whatever a parser is given, it answers with a value or a UsageError. Directives have their own tests."""

import base64
import contextlib
import gzip
import math
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rota.client.api import periods
from rota.errors import UsageError
from rota.model import units
from rota.model.jobs.arrays import Numbering
from rota.simulator import traces
from rota.wire.addresses import Address, decode_token, encode_token, split_endpoint

from support.effort import EFFORT

_PARTS = [
    *"0129.,:-/%e+ _kMGiBsmhd[]T",
    "1" * 30,
    "9" * 5_000,
    "inf",
    "nan",
    "\N{SUPERSCRIPT TWO}",
    "\u0663",
    "\0",
    "2026",
]
TEXT = st.text() | st.lists(st.sampled_from(_PARTS), max_size=8).map("".join)
many = settings(max_examples=100 * EFFORT)


@pytest.mark.parametrize(
    "parse", [units.parse_size, units.parse_duration, units.parse_gpus, units.parse_load]
)
@many
@given(value=TEXT | st.integers() | st.floats() | st.none() | st.booleans())
def test_units(parse, value):
    with contextlib.suppress(UsageError):
        found = parse(value)
        assert found is None or (found >= 0 and math.isfinite(found))


@many
@given(TEXT)
def test_arrays(text):
    with contextlib.suppress(UsageError):
        numbering = Numbering(text)
        assert all(numbering.position(numbering.number(at)) == at for at in (0, numbering.total - 1))


@many
@given(TEXT)
def test_moments_and_addresses(text):
    with contextlib.suppress(UsageError):
        assert periods.span(text, None)[0] >= 0
    with contextlib.suppress(UsageError):
        assert 0 <= split_endpoint(text)[1] < 65_536


@pytest.mark.slow
@many
@given(
    st.lists(
        st.lists(TEXT | st.integers(-2, 99).map(str), min_size=17, max_size=18).map(" ".join), max_size=3
    ),
    st.data(),
)
def test_traces(tmp_path_factory, rows, data):
    content = "\n".join(["; MaxProcs: 8", "1 0 0 9 2 0 0 2 60" + " 1" * 9, *rows]).encode(errors="replace")
    content = data.draw(st.sampled_from([content, gzip.compress(content)]))
    (path := tmp_path_factory.getbasetemp() / "trace").write_bytes(
        content[: data.draw(st.none() | st.integers(0, 200))]
    )
    with contextlib.suppress(UsageError):
        assert all(job.task_s > 0 and job.request.cpus > 0 for job in traces.read(str(path)).jobs)


@many
@given(st.integers(0, 120), TEXT, st.binary())
def test_tokens(at, text, body):
    token = encode_token("login", address := Address(("head:7682",), "f" * 64, "secret"))
    with contextlib.suppress(UsageError):
        assert decode_token("login", token[:at] + text + token[at + 1 :]) == address
    with contextlib.suppress(UsageError):  # a checksum is no signature
        summed = base64.urlsafe_b64encode(zlib.crc32(body).to_bytes(4) + body).decode()
        assert isinstance(decode_token("login", f"rota-login-{summed}"), Address)
