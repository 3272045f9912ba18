"""The wire format, and the buffer that caps a command's output."""

import json
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.frames import DATA, STDERR, Decoder, ProtocolError
from sandyard.sandboxes.shared.output_buffer import OutputBuffer

MAX_JSON = 100
CALLS = st.integers(0, 0xFFFFFFFF)
FRAMES = st.one_of(
    st.tuples(
        st.sampled_from([frames.REQUEST, frames.REPLY, frames.ERROR, DATA, STDERR]), CALLS, st.binary(max_size=99)
    ),
    st.tuples(st.sampled_from([frames.END, frames.CANCEL]), CALLS, st.just(b"")),
    st.tuples(st.just(frames.CREDIT), CALLS, st.binary(min_size=4, max_size=4)),
)
CUTS = st.lists(st.integers(0, 300))


def decode(stream, cuts=()):
    decoder = Decoder(MAX_JSON)
    return [frame for start, end in pairwise([0, *sorted(cuts), None]) for frame in decoder.feed(stream[start:end])]


def encode(sent):
    return b"".join(frames.encode(*frame) for frame in sent)


@given(st.lists(FRAMES), CUTS)
def test_frames_survive_any_cutting(sent, cuts):
    assert decode(encode(sent), cuts) == sent


@given(st.lists(FRAMES.map(lambda frame: frames.encode(*frame)) | st.binary(max_size=12)).map(b"".join), CUTS)
def test_garbage_is_refused_or_read_as_it_stands_however_it_is_cut(stream, cuts):
    try:
        whole = decode(stream)
    except ProtocolError:
        with pytest.raises(ProtocolError):
            decode(stream, cuts)
    else:
        assert decode(stream, cuts) == whole
        assert stream.startswith(encode(whole))


@pytest.mark.parametrize(
    ("kind", "size"),
    [(frames.REPLY, MAX_JSON + 1), (DATA, frames.WIDE_CHUNK + 1), (frames.CREDIT, 5), (frames.END, 1), (0, 0), (10, 0)],
)
def test_bad_frame_is_refused_before_its_body(kind, size):
    with pytest.raises(ProtocolError):
        decode(frames.encode(kind, 1, bytes(size))[:9])


@given(st.lists(st.text('[{,"\\a'), min_size=1, max_size=20))
def test_only_values_count_against_a_reply_and_never_the_text_in_strings(strings):
    body = json.dumps(strings).encode()
    with patch.object(frames, "MAX_VALUES", 10):
        if len(strings) <= 10:
            frames.require_few_values(body)
        else:
            with pytest.raises(ProtocolError):
                frames.require_few_values(body)


@given(st.integers(1, 40), st.lists(st.tuples(st.sampled_from([DATA, STDERR]), st.binary(max_size=30))))
def test_output_buffer_keeps_the_head_and_the_tail(limit, writes):
    def by_byte(runs):
        return [(stream, byte) for stream, data in runs for byte in data]

    buffer = OutputBuffer(limit)
    for write in writes:
        buffer.add(*write)
    written = by_byte(writes)
    gap = slice(limit // 2, limit // 2 + max(len(written) - limit, 0))
    assert by_byte(buffer.head.runs()) == written[: gap.start]
    assert by_byte(buffer.tail.runs()) == written[gap.stop :]
    assert buffer.omitted == {stream: sum(of == stream for of, _ in written[gap]) for stream in (DATA, STDERR)}
