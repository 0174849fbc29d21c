"""The format in which the Spark engines store and send values.

A plain pickle copies each array into a `bytes` object and out again, and a large `bytes` object is page-faulted in
4 KB at a time. Here arrays are pickled out of band: the decoded arrays are views of the received payload, which NumPy
allocates in huge pages.

A payload is a sequence of segments, each padded to _ALIGNMENT bytes. The first is a header of int64: the payload's
size, the number of other segments, and their sizes. The pickle follows, and then its buffers.
"""

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import cloudpickle
from pyspark.serializers import Serializer, SpecialLengths, pack_long, read_int, write_int, write_with_length

_ALIGNMENT = 16
_WORD_BYTES = 8


class _NarrowingPickler(cloudpickle.CloudPickler):
    """A pickler that sends int64 ids as int32 if they fit, which saves a quarter of the bytes of such a log's rows."""

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild `value`."""
        if isinstance(value, pa.Int64Array):
            with suppress(pa.ArrowInvalid):
                return pc.cast, (value.cast(pa.int32()), pa.int64())
        return super().reducer_override(value)


def list_segments(value: object) -> list[memoryview]:
    """Return byte ranges whose concatenation is the payload of `value`. They share memory with its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    pickle_stream = io.BytesIO()
    _NarrowingPickler(pickle_stream, protocol=5, buffer_callback=buffers.append).dump(value)
    contents = [pickle_stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    header = np.array([0, len(contents), *map(len, contents)], np.int64)
    contents.insert(0, header.view(np.uint8).data)
    header[0] = sum(_align_size(len(content)) for content in contents)
    paddings = (memoryview(bytes(-len(content) % _ALIGNMENT)) for content in contents)
    return [segment for pair in zip(contents, paddings, strict=True) for segment in pair if segment]


def serialize_value(value: object) -> np.ndarray:
    """Return the payload of `value` as an array of bytes."""
    return np.concatenate([np.frombuffer(segment, np.uint8) for segment in list_segments(value)])


def deserialize_value(payload: np.ndarray) -> Any:
    """Decode a writable array of bytes, whose memory the result's arrays then share."""
    segment_count = _read_word(payload, 1)
    offset = _align_size(_WORD_BYTES * (2 + segment_count))
    segments = []
    for index in range(segment_count):
        size = _read_word(payload, 2 + index)
        segments.append(payload.data[offset : offset + size])
        offset += _align_size(size)
    return pickle.loads(segments[0], buffers=segments[1:])


def deserialize_fragments(fragments: Iterable[np.ndarray]) -> Iterator[Any]:
    """Decode consecutive payloads from arrays of bytes, which may end anywhere but in the first 8 bytes of one."""
    payload = np.empty(0, np.uint8)
    filled_bytes = 0
    for fragment in fragments:
        offset = 0
        while offset < len(fragment):
            if filled_bytes == len(payload):
                payload = np.empty(_read_word(fragment[offset:], 0), np.uint8)
                filled_bytes = 0
            byte_count = min(len(fragment) - offset, len(payload) - filled_bytes)
            payload[filled_bytes : filled_bytes + byte_count] = fragment[offset : offset + byte_count]
            offset += byte_count
            filled_bytes += byte_count
            if filled_bytes == len(payload):
                yield deserialize_value(payload)


class PayloadSerializer(Serializer):
    """An RDD serializer that makes each value's payload one byte array in the JVM."""

    def dump_stream(self, iterator: Iterable[object], stream: Any) -> None:
        """Write each value of `iterator` to `stream`, preceded by its size."""
        for value in iterator:
            segments = list_segments(value)
            write_int(sum(map(len, segments)), stream)
            stream.writelines(segments)

    def load_stream(self, stream: Any) -> Iterator[Any]:
        """Yield the values of `stream`, until it or its data section ends.

        Raises:
            EOFError: The stream ends within a value.
        """
        while True:
            try:
                size = read_int(stream)
            except EOFError:
                return
            if size == SpecialLengths.END_OF_DATA_SECTION:
                return
            payload = np.empty(size, np.uint8)
            received_bytes = stream.readinto(payload.data)
            if received_bytes != size:
                raise EOFError(f"received {received_bytes} bytes of a value from the JVM, expected {size}")
            yield deserialize_value(payload)


class KeyedPayloadSerializer(PayloadSerializer):
    """An RDD serializer for (int key, value) pairs, in the format that the JVM's PairwiseRDD reads."""

    def dump_stream(self, iterator: Iterable[Any], stream: Any) -> None:
        """Write the key and the value of each pair as two consecutive byte arrays."""
        for key, value in iterator:
            write_with_length(pack_long(key), stream)
            super().dump_stream([value], stream)


def _align_size(size: int) -> int:
    return size + -size % _ALIGNMENT


def _read_word(payload: np.ndarray, index: int) -> int:
    return int(np.frombuffer(payload, np.int64, count=1, offset=_WORD_BYTES * index)[0])
