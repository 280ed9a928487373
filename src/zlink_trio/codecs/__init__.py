"""Messages to bytes and back: strict JSON by default, and other formats by choice."""

from zlink_trio.codecs.base import Codec, TypeCodec
from zlink_trio.codecs.registry import Codecs

__all__ = ["Codec", "Codecs", "TypeCodec"]
