"""Labelled, seeded streams of shifting images, from official files, clean data or a user's own list."""

from staysharp.streams.catalogue import STREAMS, open_stream, source_batches, stream_options
from staysharp.streams.stream import Batch, Stream

__all__ = ["STREAMS", "Batch", "Stream", "open_stream", "source_batches", "stream_options"]
