class Codecs:
    pass


__all__ = ["Codecs"]
